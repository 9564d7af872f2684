"""In 8 bits, no example affects another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import scaled_training as st
from support import assert_same_bits, l2_error, normal, scaled

POLICIES = ["fp8", "int8"]
X = normal(0, 8, 32) * np.exp(3 * normal(1, 8, 32))
PARAMS = {name: normal(seed, 32, 32) / 6 for seed, name in enumerate(["first", "second", "head"], 2)}
PADDED = np.concatenate([X[:4], np.full((4, 32), 1e6, np.float32)])


def attend(x):
    return jax.nn.dot_product_attention(*[x[None, :, None] / 100] * 3, is_causal=True)[0, :, 0]


def one_hot_dispatch(x):
    slots = jax.nn.one_hot(7 - jnp.arange(8), 8)
    return jnp.einsum("ts,td->sd", slots, x)[::-1]


LAYERS = {
    "dense": jnp.matmul,
    "weights on the left": lambda x, w: jax.vmap(lambda row: w @ row)(x),
    "a closed-over weight": lambda x, w: (PARAMS["second"] @ x.T).T,
    "batched": lambda x, w: jnp.einsum("thi,hij->thj", x.reshape(8, 2, 16), w[:, :16].reshape(2, 16, 16)).reshape(
        8, 32
    ),
    "ragged": lambda x, w: lax.ragged_dot(x, jnp.stack([w, w.T]), np.int32([2, 6])),
    "scanned": lambda x, w: lax.scan(lambda x, w: (x @ w, None), x, jnp.stack([w, w.T]))[0],
    "a router": lambda x, w: x * lax.top_k(x @ w, 1)[0] / 100,
    "one-hot dispatch": lambda x, w: one_hot_dispatch(x) @ w,
    "linear attention": lambda x, w: jnp.tril(jax.nn.sigmoid((x @ w / 1e6) @ x.T)) @ x,
    "causal attention": lambda x, w: attend(x @ w),
    "a causal convolution": lambda x, w: (
        lax.conv_general_dilated(x.T[None], w[..., None] * jnp.ones(2), [1], [(1, 0)])[0].T
    ),
}


def model(name):
    return lambda params, x: jax.nn.relu(LAYERS[name](x @ params["first"], params["second"])) @ params["head"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_row_keeps_every_bit_when_later_rows_change(name, policy):
    apply = jax.jit(st.autoscale(model(name), policy=policy))
    got, padded = (np.asarray(apply(scaled(PARAMS), x))[:4] for x in (X, PADDED))
    assert_same_bits(got, padded)
    assert 1e-3 < l2_error(got, model(name)(PARAMS, X)[:4]) < 0.15


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", ["dense", "a closed-over weight", "batched", "ragged", "scanned"])
def test_padding_that_is_masked_out_of_the_loss_erases_no_gradient(name, policy):
    def loss(params, x):
        return jnp.sum(model(name)(params, x)[:4] ** 2)

    got, want = jax.jit(st.grad(loss, policy=policy))(PARAMS, PADDED), jax.grad(loss)(PARAMS, PADDED)
    assert 3e-3 < l2_error(got["first"], want["first"]) < 0.25
    assert l2_error(got, want) < 0.25


@pytest.mark.parametrize("policy", POLICIES)
def test_a_row_of_zeros_still_gets_its_gradient(policy):
    x = np.concatenate([X[:4], 0 * X[4:]])
    gradient = jax.grad(lambda params, x: jnp.sum((x @ params["first"]) * X), (0, 1))
    got, want = jax.jit(st.autoscale(gradient, policy=policy))(PARAMS, x), gradient(PARAMS, x)
    assert l2_error(got[1][4:], want[1][4:]) < 0.1 and l2_error(got[0], want[0]) < 0.1


def test_a_batch_in_a_dictionary_is_not_taken_for_the_weight():
    apply = jax.jit(st.autoscale(lambda p, batch: jax.vmap(lambda x: p["first"] @ x)(batch["x"]), policy="fp8"))
    assert_same_bits(apply(PARAMS, {"x": X})[:4], apply(PARAMS, {"x": PADDED})[:4])


def test_padding_erases_no_gradient_that_a_custom_rule_recomputes():
    def block(params, x):
        return jax.nn.relu(x @ params["first"]) @ params["second"]

    recomputing = jax.custom_vjp(block)
    recomputing.defvjp(lambda *args: (block(*args), args), lambda args, g: jax.vjp(block, *args)[1](g))
    gradient = jax.grad(lambda params, x: jnp.sum((recomputing(params, x) @ params["head"])[:4] ** 2))
    assert l2_error(jax.jit(st.autoscale(gradient, policy="fp8"))(PARAMS, PADDED), gradient(PARAMS, PADDED)) < 0.25


@pytest.mark.parametrize("policy", ["fp8", "fp8_blockwise"])
@pytest.mark.parametrize("key", ["features", "embedding", "kernel", "params"])
def test_no_name_makes_a_batch_a_weight(key, policy):
    x = normal(0, 8, 32) * np.float32([[1]] * 7 + [[1e6]])
    for layer in (lambda p, batch: batch[key] @ p["first"], lambda p, batch: (p["first"].T @ batch[key].T).T):
        got = jax.jit(st.autoscale(layer, policy=policy))(PARAMS, {key: x})
        assert 0.01 < l2_error(got[:7], x[:7] @ PARAMS["first"]) < 0.06


def test_nor_does_its_gradient():
    x = normal(0, 8, 32) * np.float32([[1]] * 7 + [[1e6]])
    saliency = st.grad(lambda batch, p: jnp.sum(jnp.tanh(batch["x"] @ p["first"])), policy="fp8")
    want = jax.grad(lambda x: jnp.sum(jnp.tanh(x @ PARAMS["first"])))(x)
    assert l2_error(jax.jit(saliency)({"x": x}, PARAMS)["x"][:7], want[:7]) < 0.15
