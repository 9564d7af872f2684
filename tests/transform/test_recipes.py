"""`fp8_blockwise`, `mxfp4` and `nvfp4`, against ml_dtypes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import scaled_training as st
from support import E4M3, l2_error, normal, nvfp4, per_block

X = normal(0, 128, 256) * np.exp(normal(1, 128, 256))
PARAMS = {"w": normal(2, 256, 128) * np.exp(normal(3, 256, 1))}
COTANGENT = normal(4, 128, 128) * 1e-7


def under_powers_of_two(dtype):
    def rounded(x, block):
        scale = 2 ** np.ceil(np.log2(per_block(x, block) / float(jnp.finfo(dtype).max)))
        return (x / scale).astype(dtype).astype(np.float32) * scale

    return rounded


# How to round, and the blocks of an activation and of a weight. The contraction comes last.
RECIPES = {
    "fp8_blockwise": (under_powers_of_two(E4M3), (1, 128), (128, 128)),
    "mxfp4": (under_powers_of_two(jnp.float4_e2m1fn), (1, 32), (1, 32)),
    "nvfp4": (nvfp4, (1, 16), (16, 16)),
}


def products(params, x, cotangent):
    y, backward = jax.vjp(lambda params, x: x @ params["w"], params, x)
    grads, dx = backward(cotangent)
    return y, dx, grads["w"]


@pytest.mark.parametrize("name", RECIPES)
def test_all_three_products_round_along_their_own_contraction(name):
    rounded, tile, weight_block = RECIPES[name]
    policy = dataclasses.replace(st.Policy.of(name), hadamard_size=0, stochastic_gradients=False)
    got = jax.jit(st.autoscale(products, policy=policy))(PARAMS, X, COTANGENT)
    w = PARAMS["w"]
    want = (
        rounded(X, tile) @ rounded(w.T, weight_block).T,
        rounded(COTANGENT, tile) @ rounded(w, weight_block).T,
        rounded(X.T, tile) @ rounded(COTANGENT.T, tile).T,
    )
    for each, wanted, exact in zip(got, want, products(PARAMS, X, COTANGENT), strict=True):
        assert l2_error(each, np.float32(wanted)) < 3e-3 < 0.02 < l2_error(each, exact)


def gradients(policy, x, cotangent):
    gradient = st.grad(lambda params, x, cotangent: jnp.sum(x @ params["w"] * cotangent), (0, 1), policy=policy)
    return jax.jit(gradient)(PARAMS, x, cotangent)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_gradients_round_without_bias(name):
    rounded, _, weight_block = RECIPES[name]
    want = COTANGENT[:1] @ np.float32(rounded(PARAMS["w"], weight_block)).T

    def mean_error(policy):
        rows = gradients(policy, np.tile(X, (8, 1)), np.tile(COTANGENT[:1], (1024, 1)))[1]
        return l2_error(np.mean(rows, 0, keepdims=True), want)

    assert (
        mean_error(name) < 0.02 < 0.06 < mean_error(dataclasses.replace(st.Policy.of(name), stochastic_gradients=False))
    )


def test_only_a_weight_gradients_operands_go_through_the_hadamard_transform():
    policy = dataclasses.replace(st.Policy.of("nvfp4"), stochastic_gradients=False)
    signs = np.random.RandomState(0).choice([-1, 1], (16, 1))
    mixing = np.kron(np.eye(8), signs * scipy.linalg.hadamard(16) / 4)[:120].astype(np.float32)
    x, cotangent = X[:120], COTANGENT[:120]
    grads, dx = gradients(policy, x, cotangent)
    assert l2_error(grads["w"], nvfp4(x.T @ mixing, (1, 16)) @ nvfp4(cotangent.T @ mixing, (1, 16)).T) < 0.01
    assert l2_error(grads["w"], x.T @ cotangent) < 0.2
    assert l2_error(dx, nvfp4(cotangent, (1, 16)) @ nvfp4(PARAMS["w"], (16, 16)).T) < 3e-3


@pytest.mark.parametrize("name", RECIPES)
def test_convolutions_and_non_finite_values(name):
    def loss(params, x):
        return jnp.sum(jax.lax.conv_general_dilated(x, params["w"], (1, 1), "SAME", feature_group_count=2) ** 2)

    params, x = {"w": normal(0, 20, 9, 3, 3)}, normal(1, 3, 18, 5, 5)
    gradient = jax.jit(st.grad(loss, (0, 1), policy=name))
    assert 0.01 < l2_error(gradient(params, x), jax.grad(loss, (0, 1))(params, x)) < (0.3 if "4" in name else 0.06)
    x[0, 0, 0, 0] = np.inf
    assert not np.isfinite(gradient(params, x)[0]["w"]).all()
