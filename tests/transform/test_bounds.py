"""Scales from bounds: where the plan takes one, that none is exceeded, and that none costs accuracy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import scaled_training as st
from scaled_training.transform.autoscale import Transform
from scaled_training.transform.observer import Observer
from scaled_training.transform.plan.bounds import Bounds
from support import assert_same_bits, l2_error, normal

KEEP = np.random.default_rng(0).uniform(size=(8, 64)) < 0.9
ERF_HAS_A_PLAIN_DERIVATIVE = jax.__version_info__ < (0, 12)  # Later it splits bits, which no interval can follow.


# Each function, and whether its result, and then its input's gradient, takes a bound.
ACTIVATIONS = {
    "gelu": (jax.nn.gelu, True, True),
    "exact gelu": (lambda a: jax.nn.gelu(a, approximate=False), True, ERF_HAS_A_PLAIN_DERIVATIVE),
    "silu": (jax.nn.silu, True, True),
    "relu": (jax.nn.relu, True, True),
    "leaky relu": (jax.nn.leaky_relu, True, True),
    "elu": (jax.nn.elu, True, True),
    "hard swish": (jax.nn.hard_swish, True, True),
    "tanh": (jnp.tanh, True, True),
    "a function of our own": (lambda a: 3 * a * jax.nn.sigmoid(-1.7 * a) - 0.5, True, True),
    "dropout": (lambda a: jnp.where(KEEP, jax.nn.gelu(a) / 0.9, 0), True, True),
    "a huge mask": (lambda a: jax.nn.relu(a + np.where(KEEP[:1], 0, -1e9).astype(np.float32)), False, True),
    "a huge mask, twice": (lambda a: (a + jnp.where(KEEP, 0, -1e9)) * KEEP, False, True),
    "nan_to_num": (lambda a: jnp.nan_to_num(jnp.where(KEEP, jax.nn.gelu(a), 0)), False, False),
    "a huge branch that no entry takes": (lambda a: jnp.where(np.ones_like(KEEP), a, -1e9), False, True),
    "a huge branch that no row takes": (lambda a: jnp.where(np.ones((8, 1), bool), jax.nn.gelu(a), 1e9), True, True),
    "gates alone": (lambda a: math.prod(jax.nn.sigmoid(jnp.roll(a, i, 1) - 5) for i in range(3)), False, False),
    "in heads": (lambda a: jax.nn.gelu(a.reshape(2, 4, 8, 8)).reshape(a.shape), True, True),
    "in bfloat16": (lambda a: jax.nn.gelu(a.astype(jnp.bfloat16)).astype(a.dtype), True, True),
    "gated": (lambda a: jnp.concatenate([jax.nn.silu(a[:, :32]) * a[:, 32:], a[:, :32]], -1), False, True),
    "a sigmoid gate": (lambda a: jnp.concatenate([jax.nn.glu(a), a[:, :32]], -1), False, True),
    "squared": (lambda a: jax.nn.relu(a) ** 2, False, True),
    "exponential": (lambda a: jnp.exp(a / 64), False, False),
    "a root": (lambda a: jnp.sqrt(jnp.abs(a) + 1), False, False),
    "a cube near zero": (lambda a: jnp.tanh(a) ** 3, False, False),
    "rows rolled": (lambda a: jnp.roll(jax.nn.relu(a), 1, 0), False, False),
}
PARAMS = {
    "up": normal(0, 32, 64) / 6,
    "bias": normal(1, 64) / 4,
    "down": normal(2, 64, 32) / 8,
    "head": normal(3, 32, 4),
}
X = normal(4, 8, 32)


def model(activation):
    return lambda p, x: activation(x @ p["up"] + p["bias"]) @ p["down"] @ p["head"]


def gradient(activation):
    return jax.grad(lambda p, x: jnp.mean(model(activation)(p, x) ** 2), (0, 1))


def bounded(fn, *args, policy="fp8"):
    """The layers whose input takes a bound in the forward pass, or whose gradient does in the backward one."""
    rows, formats = st.plan(fn, policy)(*args).products, {"forward": "e4m3", "backward": "e5m2"}
    sides = [(row, row[side], row[f"{side}_scale"]) for row in rows for side in ("lhs", "rhs")]
    return {(row["layer"], row["direction"]) for row, *side in sides if side == [formats[row["direction"]], "bounded"]}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_which_functions_pass_a_bound_on(name):
    activation, forward, backward = ACTIVATIONS[name]
    found = bounded(gradient(activation), PARAMS, X)
    assert (("down", "forward") in found, ("up", "backward") in found) == (forward, backward)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_bounds_cost_no_accuracy(name, monkeypatch):
    fn = gradient(ACTIVATIONS[name][0])
    with_bounds = jax.jit(st.autoscale(fn, policy="fp8"))(PARAMS, X)
    monkeypatch.setattr(Bounds, "formula", lambda *_: None)
    assert l2_error(with_bounds, jax.jit(st.autoscale(fn, policy="fp8"))(PARAMS, X)) < 0.02


def test_a_huge_row_of_padding_leaves_the_others_their_gradient():
    is_used = (np.arange(8) < 6)[:, None]
    fn, x = gradient(lambda a: jnp.where(is_used, jax.nn.gelu(a), 0)), np.where(is_used, X, np.float32(1e9))
    assert bounded(fn, PARAMS, x) == {("down", "forward"), ("up", "backward")}
    assert l2_error(jax.jit(st.autoscale(fn, policy="fp8"))(PARAMS, x)[0]["up"], fn(PARAMS, x)[0]["up"]) < 0.15


@pytest.mark.parametrize("spec", [("d",), (), (None, "d")], ids=str)
def test_a_bound_follows_explicit_sharding(spec):
    def apply(p, x):
        return jax.sharding.reshard(jax.nn.gelu(x @ p["up"]), jax.P(*spec)) @ p["down"] @ p["head"]

    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X.reshape(2, 4, 32), jax.P("d"))
        got, want = jax.jit(st.autoscale(apply, policy="fp8"))(PARAMS, x), jax.jit(apply)(PARAMS, x)
        assert bool(bounded(apply, PARAMS, x)) == (spec == ("d",))
    got = st.asarray(got)
    assert got.sharding == want.sharding and l2_error(got, want) < 0.1


@pytest.mark.parametrize("policy", ["int8", "mxfp8", "fp16"])
def test_other_formats_are_measured(policy):
    assert st.plan(gradient(jax.nn.gelu), policy)(PARAMS, X).bounded_scales == 0


@pytest.mark.parametrize(
    "wrap", [jax.checkpoint, lambda fn: lambda p, x: lax.map(lambda rows: fn(p, rows), x[None])], ids=["remat", "scan"]
)
def test_bounds_reach_into_calls(wrap):
    fn = jax.grad(lambda p, x: jnp.mean(wrap(model(jax.nn.gelu))(p, x) ** 2), (0, 1))
    assert bounded(fn, PARAMS, X) == {("down", "forward"), ("up", "backward")}
    assert l2_error(jax.jit(st.autoscale(fn, policy="fp8"))(PARAMS, X), fn(PARAMS, X)) < 0.15


class Fullest(Observer):
    """The largest share of its bound that an entry takes, before it is quantized."""

    compares = True

    def __init__(self):
        self.shares = []

    def computed(self, step, operands, results):
        if getattr(step, "is_bounded", False):
            x, scale = operands
            share = jnp.max(jnp.abs(x.float32) / scale.data) / step.format.largest
            jax.debug.callback(self.shares.append, share)


@pytest.mark.numerics
@pytest.mark.parametrize("name", [name for name, (_, _, backward) in ACTIVATIONS.items() if backward])
def test_no_entry_exceeds_its_bound_even_where_rows_and_weights_are_parallel(name):
    direction, observer = np.sign(normal(0, 32, 1)), Fullest()
    columns = np.where(np.arange(64) % 3, 1, -1).astype(np.float32)
    parallel = PARAMS | {"up": direction * columns / 32, "down": (direction * columns).T, "head": direction}
    run = jax.jit(Transform(st.Policy.of("fp8"), observer=observer)(gradient(ACTIVATIONS[name][0])))
    for size in (1e-25, 1e-3, 1, 30, 1e4):
        rows = np.float32(size * np.linspace(-2, 2, 8)[:, None] * direction.T)
        for bias in (0, 1):
            run(parallel | {"bias": bias * PARAMS["bias"]}, rows)
    jax.effects_barrier()
    assert 0.05 < max(observer.shares) <= 1


@pytest.mark.numerics
def test_a_row_keeps_every_bit_and_a_nan_stays_in_its_own():
    params = st.TrainState.create(apply_fn=None, params=PARAMS, tx=optax.sgd(1), policy="fp8").params
    assert bounded(model(jax.nn.gelu), params, X)
    apply = jax.jit(lambda x: st.asarray(st.autoscale(model(jax.nn.gelu))(params, x)))
    others = np.concatenate([X[:4], 1e6 * X[4:]])
    others[6, 0], others[7, 0] = np.nan, np.inf
    got = np.asarray(apply(others))
    assert_same_bits(got[:4], np.asarray(apply(X))[:4])
    assert np.isfinite(got[:6]).all() and not np.isfinite(got[6:]).any()


WIDE_LAYERS = {
    "gelu": lambda a, b: jax.nn.gelu(a),
    "gated": lambda a, b: jax.nn.silu(a) * b,
    "squared": lambda a, b: jax.nn.relu(a) ** 2,
    "exponential": lambda a, b: jnp.exp(a / 32) * b,
}


@pytest.mark.parametrize("name", WIDE_LAYERS)
def test_a_wide_layer_with_a_few_large_features_is_as_accurate_as_when_measured(name, monkeypatch):
    def outliers(length):
        return np.where(np.arange(length) < 4, 30, 1).astype(np.float32)

    params = {key: normal(seed, 8192, 128) / 110 * outliers(128) for seed, key in enumerate("ab")}
    params |= {"down": normal(2, 128, 8192) / 11, "head": normal(3, 8192, 4) / 90}
    x = normal(4, 16, 8192) * outliers(8192)

    def loss(p):
        return jnp.mean((WIDE_LAYERS[name](x @ p["a"], x @ p["b"]) @ p["down"] @ p["head"]) ** 2)

    def errors():
        got = jax.jit(st.grad(loss, policy="fp8"))(params)
        ordinary_features = l2_error(got["a"][:, 4:], want["a"][:, 4:]), l2_error(got["down"][4:], want["down"][4:])
        return np.array([l2_error(got, want), *ordinary_features])

    want = jax.jit(jax.grad(loss))(params)
    with_bounds = errors()
    monkeypatch.setattr(Bounds, "formula", lambda *_: None)
    assert np.all(with_bounds < 1.1 * errors())


def test_bounds_reach_ragged_experts():
    def loss(p, x):
        hidden = jax.nn.gelu(lax.ragged_dot(x, jnp.stack([p["up"], -p["up"]]), np.int32([2, 5])))
        return jnp.mean((lax.ragged_dot(hidden, jnp.stack([p["down"]] * 2), np.int32([2, 5])) @ p["head"]) ** 2)

    assert bounded(jax.grad(loss), PARAMS, X) == {("down", "forward"), ("up", "backward")}
    assert 0.02 < l2_error(jax.jit(st.grad(loss, policy="fp8"))(PARAMS, X), jax.grad(loss)(PARAMS, X)) < 0.15
