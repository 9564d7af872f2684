"""8-bit and bfloat16 matmuls, against the same arithmetic in NumPy and ml_dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scaled_training as st
from support import E4M3, E5M2, normal, worst_error


def rounded(x, dtype, block_axis=None):
    def piece(x, axis):
        scale = 2.0 ** np.ceil(np.log2(np.abs(x).max(axis, keepdims=True) / float(jnp.finfo(dtype).max)))
        return (x / scale).astype(dtype).astype(np.float32) * scale

    if block_axis is None:
        return piece(x, None)
    blocks = np.split(x, range(32, x.shape[block_axis], 32), block_axis)
    return np.concatenate([piece(block, block_axis) for block in blocks], block_axis)


def spread_out(seed, *shape):
    return normal(seed, *shape) * np.exp(2 * normal(seed + 10, *shape))


X, W, G = spread_out(0, 40, 70), spread_out(1, 70, 36), 1e-7 * spread_out(2, 40, 36)


def forward_and_backward(policy, kind):
    """`X @ W` and its gradients for `G`, as a matmul or as the 1x1 convolution that equals it."""

    def convolve(x, w):
        return jax.lax.conv_general_dilated(x, w, (1,), "VALID", dimension_numbers=("NCH", "IOH", "NCH"))

    def fn(x, w, g):
        product = convolve if kind == "convolution" else jnp.matmul
        return product(x, w), *jax.grad(lambda x, w: jnp.sum(product(x, w) * g), (0, 1))(x, w)

    args = [x[..., None] if kind == "convolution" else x for x in (X, W, G)]
    return [np.squeeze(x) for x in jax.jit(st.autoscale(fn, policy=policy))(*args)]


@pytest.mark.parametrize("kind", ["matmul", "convolution"])
@pytest.mark.parametrize(("values", "gradients"), [(E4M3, E5M2), (jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz)])
def test_fp8_rounds_values_to_e4m3_and_gradients_to_e5m2(values, gradients, kind):
    """Neither operand is known to be a weight here, so each has a scale for each row along the contraction."""

    def by_rows(x, dtype):
        return np.stack([rounded(row, dtype) for row in x])

    x, w = by_rows(X, values), by_rows(W.T, values).T
    g_rows, g_columns = by_rows(G, gradients), by_rows(G.T, gradients).T
    got = forward_and_backward(st.Policy(operands=values, gradient_operands=gradients), kind)
    assert worst_error(got, (x @ w, g_columns @ w.T, x.T @ g_rows)) < 1e-6


@pytest.mark.parametrize("kind", ["matmul", "convolution"])
def test_mx_blocks_follow_each_products_own_contraction(kind):
    def product(a, b):
        return rounded(a, E4M3, 1) @ rounded(b, E4M3, 0)

    assert worst_error(forward_and_backward("mxfp8", kind), (product(X, W), product(G, W.T), product(X.T, G))) < 1e-6


@pytest.mark.parametrize("kind", ["matmul", "convolution"])
def test_bf16_rounds_every_operand(kind):
    x, w, g = (array.astype(jnp.bfloat16).astype(np.float32) for array in (X, W, G))
    assert worst_error(forward_and_backward("bf16", kind), (x @ w, g @ w.T, x.T @ g)) < 1e-6


def test_two_gradients_are_never_both_e5m2():
    def penalty(w):
        return jnp.sum(jax.grad(lambda x: jnp.sum(jnp.tanh(x @ w)))(X) ** 2)

    text = jax.jit(st.grad(penalty, policy="fp8")).trace(W).lower(lowering_platforms=("cuda",)).as_text()
    counts = [line.count("xf8E5M2>") for line in text.splitlines() if "dot_general" in line]
    assert max(counts) == 1


def test_a_recomputed_activation_is_not_taken_for_a_gradient():
    def fn(w):
        return jnp.sum(jnp.sin(jnp.sin(X @ w / 100) @ w.T / 100))

    kept, recomputed = (jax.jit(st.grad(f, policy="fp8"))(W) for f in (fn, jax.checkpoint(fn)))
    assert worst_error(recomputed, kept) < 2e-3 < worst_error(kept, jax.grad(fn)(W))


@pytest.mark.parametrize("policy", ["fp8", "mxfp8"])
@pytest.mark.parametrize("product", [lambda h, w: h @ w, lambda h, w: (w.T @ h.T).T])
def test_what_all_of_a_heads_rows_share_gets_no_gradient(policy, product):
    """As in a pretrained language model, the first feature moves every logit alike, and so can't change the loss."""
    hidden, head = normal(0, 64, 16), 0.1 * normal(1, 16, 200)
    head[0] = 1

    def loss(head, hidden):
        return -jax.nn.log_softmax(product(hidden, head))[:, 0].mean()

    got = jax.jit(st.grad(loss, 1, policy=policy))(head, hidden)
    # In 8 bits the target's entry, just under 1, nearly always rounds up: the mean is then 0.05 or more.
    assert abs(got[:, 0].mean()) < 3e-3 * np.abs(got[:, 1:]).mean()
    assert 1e-3 < worst_error(got, jax.grad(loss, 1)(head, hidden)) < 0.02
