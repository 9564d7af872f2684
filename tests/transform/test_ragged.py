"""`ragged_dot`, against a loop over the experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scaled_training as st
from support import E4M3, equations, l2_error, normal

SIZES = np.int32([20, 0, 37, 0])  # and 7 rows that no expert takes
PARAMS = {"experts": normal(0, 4, 48, 24) * 1e-6}
X, TARGET = normal(1, 64, 48), normal(2, 64, 24) * 1e-9


def ragged(params, x):
    return jax.lax.ragged_dot(x, params["experts"], SIZES)


def looped(params, x):
    *parts, rest = jnp.split(x, np.cumsum(SIZES))
    return jnp.concatenate([*map(jnp.matmul, parts, params["experts"]), jnp.zeros((len(rest), 24))])


def with_gradients(fn):
    return lambda *args: (fn(*args), *jax.grad(lambda *args: jnp.sum(fn(*args) * TARGET), (0, 1))(*args))


@pytest.mark.parametrize(
    ("policy", "least", "most"),
    [
        ("fp32", 0, 1e-6),
        ("bf16", 1e-3, 6e-3),
        ("fp16", 1e-4, 6e-4),
        ("fp8", 0.02, 0.08),
        ("mxfp8", 0.02, 0.05),
        ("fp8_blockwise", 0.02, 0.05),
        ("nvfp4", 0.1, 0.25),
    ],
)
def test_it_follows_the_policy_with_both_its_gradients(policy, least, most):
    got = jax.jit(st.autoscale(with_gradients(ragged), policy=policy, strict=True))(PARAMS, X)
    for each, want in zip(got, with_gradients(looped)(PARAMS, X), strict=True):
        assert least <= l2_error(each, want) < most
    assert not np.any(got[0][57:]) and not np.any(got[1]["experts"][1::2]) and not np.any(got[2][57:])


def test_its_operands_are_ml_dtypes_and_an_override_reaches_its_gradients():
    got = st.autoscale(lambda x, w: jax.lax.ragged_dot(x, w, SIZES), policy="fp8")(X, normal(0, 4, 48, 24))
    rounded = [(x * 64).astype(E4M3).astype(np.float32) / 64 for x in (normal(0, 4, 48, 24), X)]
    assert l2_error(got, looped({"experts": rounded[0]}, rounded[1])) < 1e-6

    def types(policy):
        jaxpr = jax.make_jaxpr(st.grad(lambda p, x: jnp.sum(ragged(p, x) ** 2), (0, 1), policy=policy))(PARAMS, X)
        return {x.aval.dtype.name for eqn in equations(jaxpr.jaxpr, "ragged_dot_general") for x in eqn.invars[:2]}

    assert {"float8_e4m3fn", "float8_e5m2"} <= types("fp8")
    assert types(st.Policy.of("fp8").override({"experts": "fp16"})) == {"float16"}


@pytest.mark.parametrize("policy", ["fp8", "int8", "fp16", "mxfp8"])
@pytest.mark.parametrize("unused", [1e3, 1e30, np.nan])
def test_what_an_unused_row_holds_changes_nothing(policy, unused):
    def three_products(w, x, g):
        def product(w, x):
            return jax.lax.ragged_dot(x, w["experts"], np.int32([2]))

        dw, dx = jax.grad(lambda w, x: jnp.sum(product(w, x) * g), (0, 1))(w, x)
        return product(w, x), dx, dw["experts"]

    x, g = np.float32([[1], [1], [unused]]), np.float32([[1e-4], [1e-4], [unused]])
    got = jax.jit(st.autoscale(three_products, policy=policy))({"experts": np.ones((1, 1, 1), np.float32)}, x, g)
    for each, want in zip(got, ([1, 1, 0], [1e-4, 1e-4, 0], [2e-4]), strict=True):
        np.testing.assert_allclose(np.ravel(each), want, rtol=0.1)


def test_a_rarely_used_expert_keeps_its_gradient():
    target = TARGET * np.where(np.arange(64) < 20, 1e-12, 1)[:, None].astype(np.float32)
    got, want = (
        jax.jit(grad(lambda params, fn=fn: jnp.sum(fn(params, X) * target)))(PARAMS)["experts"]
        for grad, fn in ((lambda fn: st.grad(fn, policy="fp8"), ragged), (jax.grad, looped))
    )
    assert l2_error(got[0], want[0]) < 0.08 and l2_error(got[2], want[2]) < 0.08
