"""The `int8` preset, against integer arithmetic in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from jax import lax
from jax.sharding import AxisType

import scaled_training as st
from support import equations, l2_error, normal, operand_types

X, W, G = normal(0, 24, 64) * np.exp(normal(1, 24, 1)), normal(2, 64, 20), 1e-7 * normal(3, 24, 20)
SIGNS = np.random.RandomState(0).choice([-1, 1], (32, 1))


def integer_product(a, b):
    """`a @ b.T`, with a scale for each row."""
    scales = [np.abs(x).max(-1, keepdims=True) / 127 for x in (a, b)]
    lhs, rhs = (np.rint(x / scale).astype(np.int64) for x, scale in zip((a, b), scales, strict=True))
    return np.float32(lhs @ rhs.T * scales[0] * scales[1].T)


def mixed(x):
    return (np.float64(x).reshape(-1, 32) @ (SIGNS * scipy.linalg.hadamard(32)) / 32**0.5).reshape(x.shape)


def three_products(params, x, g, product=jnp.matmul):
    dw, dx = jax.grad(lambda params, x: jnp.sum(product(x, params["w"]) * g), (0, 1))(params, x)
    return product(x, params["w"]), dx, dw["w"]


def run(fn, *args):
    return jax.jit(st.autoscale(fn, policy="int8"))(*args)


def test_all_three_products_are_numpys():
    """The gradient's entries are whole steps of its rows, and of its balanced columns, so no noise moves them."""
    g = np.float32(2.0**-24 * 127 * np.sign(G) * (np.abs(G) > 5e-8))
    x = X / np.abs(X).max(1, keepdims=True)
    y, dx, dw = run(three_products, {"w": W}, x, g)
    assert l2_error(y, integer_product(mixed(x), mixed(W.T))) < 1e-6
    assert l2_error(dx, integer_product(g, W)) < 1e-6
    assert l2_error(dw, integer_product(x.T, g.T).astype(jnp.bfloat16).astype("f4")) < 1e-3
    for got, exact in zip(run(three_products, {"w": W}, X, G), three_products({"w": W}, X, G), strict=True):
        assert 3e-3 < l2_error(got, exact) < 0.015


def test_small_entries_beside_a_large_one_reach_the_layer_before():
    g = np.ones((4096, 64), np.float32)
    g[:, 0] = 300 * np.random.default_rng(0).permutation(np.repeat([-1, 1], 2048))
    params = {"bias": np.zeros(64, np.float32), "w": normal(0, 64, 64)}
    gradient = jax.grad(lambda p, x: jnp.sum(((x + p["bias"]) @ p["w"]) * g))
    x = normal(1, 4096, 64)
    assert l2_error(run(gradient, params, x)["bias"], gradient(params, x)["bias"]) < 0.05


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_every_platform_gets_int8_products_with_int32_sums(platform):
    gradient = jax.jit(st.value_and_grad(lambda p, x: jnp.sum((x @ p["w"]) ** 2), (0, 1), policy="int8"))
    text = gradient.trace({"w": W}, X).lower(lowering_platforms=(platform,)).as_text()
    dots = [line for line in text.splitlines() if "dot_general" in line and "xi8>" in line]
    assert len(dots) == 3 and all(line.count("xi8>") == 2 and line.endswith("xi32>") for line in dots)


@pytest.mark.parametrize(
    ("spec", "a", "b"),
    [
        ("i,i->", (5,), (5,)),
        ("ij,j->i", (3, 33), (33,)),
        ("i,j->ij", (3,), (7,)),
        ("bij,bkj->kbi", (2, 3, 50), (2, 5, 50)),
        ("abcd,dbe->eca", (2, 3, 1, 7), (7, 3, 5)),
        ("ij,jk->ik", (3, 0), (0, 2)),
    ],
)
def test_any_shape_works_at_any_magnitude(spec, a, b):
    def fn(w, x):
        y, backward = jax.vjp(lambda w, x: jnp.einsum(spec, x, w), w, x)
        return y, *backward(jnp.ones_like(y))

    w, x = np.abs(normal(0, *b)) * 1e-20, np.abs(normal(1, *a)) * 1e20
    for got, want in zip(run(fn, w, x), fn(w, x), strict=True):
        np.testing.assert_allclose(got, want, atol=0.03 * np.abs(want).max(initial=0))


def test_a_long_sum_does_not_overflow():
    plain, terms = dataclasses.replace(st.Policy.of("int8"), hadamard_size=0), 300_001
    ones = np.ones((2, terms), np.float32)
    assert 127 * 127 * terms > 2**31
    np.testing.assert_allclose(jax.jit(st.autoscale(lambda a: a @ a.T, plain))(ones), terms, rtol=1e-6)

    sizes = np.int32([terms - 1000, 0, 1000])
    gradient = st.grad(lambda w, x: lax.ragged_dot(x, w, sizes).sum(), policy="int8")
    np.testing.assert_allclose(jax.jit(gradient)(np.ones((3, 2, 2), "f4"), ones.T)[:, 0, 0], sizes, rtol=4e-3)


def test_zeros_stay_zeros_and_what_is_not_finite_stays_in_its_row():
    x = X.copy()
    x[0], x[1, 5], x[2, 5] = 0, np.nan, np.inf
    y = np.asarray(run(jnp.matmul, x, W))
    assert not y[0].any() and not np.isfinite(y[1:3]).any() and np.isfinite(y[3:]).all()


@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_among_thousands_of_entries_is_not_dropped(side):
    operands = [np.ones((64, 64), np.float32) for _ in range(2)]
    operands[side][7, 7] = np.nan
    np.testing.assert_allclose(run(jnp.matmul, *operands), np.matmul(*operands), rtol=0.02)


def test_a_step_with_a_nan_weight_is_skipped():
    def step(state):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((jnp.ones((64, 64)) @ p["w"]) ** 2))(state.params)
        return state.apply_gradients(grads=grads).skipped_steps, loss

    w = jnp.ones((64, 64)).at[7, 7].set(np.nan)
    skipped, loss = run(step, st.TrainState.create(apply_fn=None, params={"w": w}, tx=optax.sgd(1), policy="int8"))
    assert skipped == 1 and np.isnan(loss)


def test_a_rarely_used_expert_keeps_its_gradient():
    sizes, experts = np.int32([8, 0, 12]), normal(4, 3, 64, 20)
    g = G * np.where(np.arange(24) < 8, 1e-6, 1)[:, None].astype(np.float32)

    def fn(params, x):
        return three_products(params, x, g, lambda x, w: lax.ragged_dot(x, w, sizes))

    jaxpr = jax.make_jaxpr(st.autoscale(fn, policy="int8"))({"w": experts}, X).jaxpr
    assert [x.aval.dtype for eqn in equations(jaxpr, "ragged_dot_general") for x in eqn.invars[:2]] == [jnp.int8] * 6
    got, want = run(fn, {"w": experts}, X), fn({"w": experts}, X)
    assert all(3e-3 < l2_error(*pair) < 0.02 for pair in zip(got, want, strict=True))
    assert l2_error(got[2][0], want[2][0]) < 0.02


def test_a_convolution_is_bfloat16_and_an_override_reaches_a_layer():
    def fn(params, x):
        return lax.conv(x[None], params["kernel"], (1,), "SAME"), x @ params["w"], x @ params["head"]

    params = {"kernel": normal(0, 2, 24, 3), "w": W, "head": W}
    rows = st.plan(fn, st.Policy.of("int8").override({"head": "fp16"}))(params, X).products
    assert [(row["lhs"], row["reason"]) for row in rows] == [
        ("bfloat16", "has no int8 form"),
        ("int8", "policy"),
        ("float16", "override"),
    ]
    assert ("int8", "int8") in operand_types(st.autoscale(fn, st.Policy.of("fp8").override({"w": "int8"})), params, X)


def test_a_frozen_weight_takes_one_byte_and_is_reported_on():
    state = st.TrainState.create(apply_fn=None, params={"w": W}, tx=optax.sgd(1), policy="int8", frozen=["w"])
    assert state.params["w"].data.dtype == jnp.int8
    report = st.report(lambda state, x: x @ state.params["w"])(state, X)
    assert report.is_accurate and report.rows[0]["format"] == "int8" and 3e-3 < report.error < 0.02


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.as_scaled_array(X, "int8"), "needs a block_size"),
        (lambda: st.Policy(params="int8"), "needs a block_size"),
        (lambda: st.Policy(operands="int8", gradient_operands="e5m2"), "can't multiply int8 by e5m2"),
    ],
)
def test_int8_without_blocks_is_for_both_operands_only(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("policy", "w_spec"), [("int8", jax.P()), ("int8", jax.P(None, "x")), ("fp8", jax.P())])
def test_four_devices_give_what_one_does(policy, w_spec, axis_type):
    gradient = jax.jit(st.value_and_grad(lambda p, x: jnp.sum(jnp.tanh(x @ p["w"])), policy=policy))
    mesh, want = jax.make_mesh((4,), ("x",), (axis_type,)), gradient({"w": W / 8}, X)
    with jax.set_mesh(mesh):
        got = gradient({"w": jax.device_put(W / 8, w_spec)}, jax.device_put(X, jax.P() if w_spec else jax.P("x")))
    assert l2_error(got, want) < 3e-3
