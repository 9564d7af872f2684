"""Rounding and recomputing between products: neither may lose what float32 would have kept."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import scaled_training as st
from support import l2_error, normal, scaled

X, W = normal(0, 16, 16), normal(1, 16, 16) / 4
MASK = np.where(np.tri(16), 0, np.finfo(np.float32).min).astype(np.float32)
TOLERANCES = [("fp16", 2e-3), ("bf16", 0.01), ("fp8", 0.1)]


def error(fn, *args, policy="fp16"):
    return l2_error(jax.jit(st.autoscale(fn, policy=policy))(*args), jax.jit(fn)(*args))


def normalized(x):
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True))


PLAIN_SUMS = {
    "a mask": (lambda h, plain: jax.nn.relu(h + plain) ** 2, MASK),
    "a mask of constants": (lambda h, plain: jax.nn.sigmoid(h + jnp.where(plain < 0, MASK.min(), 0)), MASK),
    "an offset": (lambda h, plain: normalized(h + plain), 1000 + X),
    "a multiple of an offset": (lambda h, plain: normalized(0.99 * plain + h), 1000 + X),
    "an offset that is closed over": (lambda h, plain: normalized(1000 + X + h), X),
}


@pytest.mark.parametrize(("policy", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("name", PLAIN_SUMS)
def test_a_sum_with_a_plain_array_is_not_narrowed(name, policy, tolerance):
    fn, plain = PLAIN_SUMS[name]
    gradient = jax.grad(lambda w, plain: jnp.sum(fn(jnp.matmul(X, w), plain) * X))
    assert error(gradient, W, plain, policy=policy) < tolerance


@pytest.mark.parametrize(("policy", "tolerance"), TOLERANCES)
def test_a_residual_stream_keeps_small_changes(policy, tolerance):
    def change(w, x):
        h = start = x @ w
        for _ in range(4):
            h = h + 1e-3 * jnp.tanh(h @ w)
        return h - start

    assert error(change, W, X, policy=policy) < tolerance


def test_a_checkpoint_in_a_float32_scope_saves_float32():
    def loss(w, x):
        cool = st.policy_scope("fp32")(jax.checkpoint(lambda kelvin: jnp.tanh((kelvin - 300) @ w)))
        return jnp.sum(cool(300 + x + x @ w) ** 2)

    assert error(jax.grad(loss), W, X, policy="bf16") < 0.02


def test_recomputed_scores_still_have_their_maximum():
    def loss(w, queries, documents):
        scores = jnp.einsum("bqe,bde->bqd", normalized(queries @ w), normalized(documents @ w))
        return -jax.nn.log_softmax(scores.max(-1).mean(-1))[0]

    assert error(jax.grad(loss), W[:, :8], normal(2, 4, 32, 16), normal(3, 4, 32, 16)) < 5e-3


@pytest.mark.parametrize("length", [16, 64])
def test_large_attention_scores_are_multiplied_again(length):
    def loss(w, x):
        return jnp.sum(jax.nn.dot_product_attention(*jnp.split(x @ w, 3, -1)) ** 2)

    w, x = normal(2, 8, 12) / 3, normal(3, 2, length, 1, 8)
    assert all(row["shape"].count(length) < 2 for row in st.plan(jax.grad(loss), "fp16")(w, x).kept)
    assert 1e-5 < error(jax.grad(loss), w, x) < 2e-3


def test_each_float16_convolution_of_a_chain_is_measured():
    def chain(x, kernels):
        for kernel in kernels:
            x = lax.conv(x, kernel, (1, 1), "SAME")
        return x

    assert error(chain, normal(0, 1, 64, 6, 6), list(normal(1, 6, 64, 64, 3, 3) / 24)) < 2e-3


def test_layers_that_all_ask_for_float32_round_nothing_between_them():
    def loss(w, x):
        for _ in range(2):
            x = x + jnp.dot(jax.nn.gelu(jnp.dot(x, w, precision="highest")), w, precision="highest")
        return jnp.sum(x**2)

    assert l2_error(jax.jit(st.grad(loss, policy="fp8"))(W, X), jax.grad(loss)(W, X)) < 1e-5


@pytest.mark.parametrize("move", [jax.device_put, lax.optimization_barrier])
def test_a_move_of_several_arrays_scales_only_the_scaled_one(move):
    moved, ids = jax.jit(st.autoscale(lambda x, ids: move((x, ids))))(scaled(X), np.arange(4, dtype=np.int32))
    assert ids.dtype == jnp.int32 and ids.tolist() == [0, 1, 2, 3]
    assert l2_error(moved, X) < 1e-3


def test_a_large_4_bit_tensor_can_be_kept():
    def loss(w, x):
        return jnp.sum((x @ w) * jnp.sort(x, 0).astype(jnp.int4).astype(jnp.float32))

    assert error(jax.grad(loss), W[:8, :8], 2 * normal(2, 9000, 8)) < 2e-3


def test_the_backward_pass_can_write_to_a_reference():
    @jax.custom_vjp
    def log_gradient(ref, x):
        return x

    def backward(ref, gradient):
        ref[...] = jnp.abs(gradient).max()
        return None, gradient

    log_gradient.defvjp(lambda ref, x: (x, ref), backward)

    def step(w, x):
        ref = jax.new_ref(jnp.zeros(()))
        return jax.grad(lambda w: jnp.sum(log_gradient(ref, x @ w) ** 2))(w), ref[...]

    assert error(step, W, X) < 2e-3


@pytest.mark.parametrize("policy", ["fp16", "fp8"])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_checkpoint_recomputes_from_the_forward_passs_values(policy, in_a_loop):
    """In bfloat16, a decay of 0.9985 is 1."""

    def gradient(wrap):
        def layer(params):
            decay = jax.nn.sigmoid(X[0] @ params["w"] + params["bias"])
            return wrap(lambda decay: lax.fori_loop(0, 2048, lambda _, h: decay * h, jnp.ones(16)))(decay).mean()

        stacked = {"w": W[None] / 100, "bias": np.float32([6.5])}
        loss = (lambda p: lax.map(layer, p).sum()) if in_a_loop else (lambda p: layer(jax.tree.map(lambda x: x[0], p)))
        return jax.jit(st.grad(loss, policy=policy))(stacked)["bias"]

    np.testing.assert_allclose(gradient(jax.checkpoint), 0.142, rtol=0.01)
    np.testing.assert_allclose(gradient(jax.checkpoint), gradient(lambda fn: fn), rtol=0.01)


@pytest.mark.parametrize("policy", ["fp16", "fp8"])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_checkpointed_router_sends_gradients_to_the_experts_that_were_used(policy, in_a_loop):
    @jax.checkpoint
    def route(h, probe):
        gates, chosen = lax.top_k(jax.nn.softmax(normalized(h) @ W), 2)
        return h, (jnp.sum(gates * jnp.take_along_axis(probe, chosen, -1)), chosen)

    def loss(probe, x):
        h = x + jnp.tanh(x @ W)
        h, (total, chosen) = lax.scan(route, h, probe[None]) if in_a_loop else route(h, probe)
        return total.sum() + 0 * h.sum(), chosen.reshape(-1, 2)

    x = normal(2, 4096, 16)
    gradient, chosen = jax.jit(st.grad(loss, (0, 1), has_aux=True, policy=policy))(np.ones_like(x), x)
    np.testing.assert_array_equal(np.nonzero(gradient[0])[1].reshape(-1, 2), np.sort(chosen))
