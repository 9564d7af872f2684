"""No wrapper and no override changes what a matmul needs, and what follows the gradient runs as written."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax
from jax.experimental import compute_on, xla_metadata

import scaled_training as st
from support import l2_error, normal, random_variables

X = normal(0, 16, 16)
PARAMS = {name: normal(seed, 16, 16) / 4 for seed, name in enumerate(["first", "second", "head"], 1)}


def formats(fn, *args, policy="fp8"):
    """For each layer and direction, the formats of its matmuls."""
    found = {}
    for row in st.plan(fn, policy)(*args).products:
        found.setdefault((row["layer"], row["direction"]), set()).add(tuple(sorted((row["lhs"], row["rhs"]))))
    return found


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        angles = jnp.arange(1000.0, 1016)[:, None] @ self.param("frequencies", nn.initializers.ones, (1, 16))
        h = nn.Dense(16, name="plain")(x) * jnp.cos(angles) + nn.Dense(16, precision="highest", name="exact")(x)
        h = jax.nn.softmax(h @ h.T / 16) @ h
        return h * lax.top_k(nn.Dense(8, name="router")(h), 1)[0]


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="head")(Block(name="block_0")(x))


VARIABLES = random_variables(Model(), X)
MANTISSAS = {"e2m1": 1, "e4m3": 3, "bfloat16": 7, "float16": 10, "float32": 23}


def mantissas(fn, policy):
    return np.array([MANTISSAS[row["lhs"].split("/")[0]] for row in st.plan(fn, policy)(VARIABLES, X).products])


@pytest.mark.parametrize(("base", "wider"), [("fp8", "bf16"), ("fp8", "fp16"), ("nvfp4", "fp8")])
def test_widening_a_block_narrows_nothing(base, wider):
    before, policy = mantissas(Model().apply, base), st.Policy.of(base)
    by_scope = mantissas(st.policy_scope(wider)(Model().apply), base)
    by_name, by_glob = (mantissas(Model().apply, policy.override({key: wider})) for key in ("block_0", "block_0/*"))
    for after in (by_name, by_glob, by_scope):
        assert np.all(after >= before) and np.any(after > before)


def test_widening_a_block_whose_only_matmul_is_an_angle_leaves_it_exact():
    @jax.named_scope("rotary")
    def rotate(x):
        return x * jnp.cos(jnp.arange(1000.0, 1016)[:, None] @ jnp.ones((1, 16)))

    (row,) = st.plan(rotate, st.Policy.of("fp8").override({"rotary": "bf16"}))(X).products
    assert row["lhs"] == "float32"


def test_widening_a_block_lowers_the_error():
    def error(policy):
        return l2_error(jax.jit(st.autoscale(Model().apply, policy))(VARIABLES, X), Model().apply(VARIABLES, X))

    assert error(st.Policy.of("fp8").override({"block_0": "bf16"})) < error("fp8") / 2


def test_only_an_override_of_that_very_layer_lifts_a_need_for_float32():
    def exact(pattern):
        policy = st.Policy.of("fp16").override({pattern: "fp8"})
        return formats(Model().apply, VARIABLES, X, policy=policy)["block_0/exact", "forward"]

    assert exact("block_*") == {("float32", "float32")}
    assert exact("exact") == exact("block_*/exact") == exact("exact/kernel") == {("e4m3", "e4m3")}


def layers(params, x):
    return jnp.tanh(jnp.tanh(x @ params["first"]) @ params["second"])


def with_own_rule(fn, **options):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *args: jax.vjp(fn, *args), lambda backward, g: backward(g), **options)
    return wrapped


def recomputing(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *args: (fn(*args), args), lambda args, g: jax.vjp(fn, *args)[1](g))
    return wrapped


def with_own_batching(fn):
    wrapped = jax.custom_batching.custom_vmap(fn)
    wrapped.def_vmap(lambda size, is_batched, *args: pytest.fail("Nothing is mapped."))
    return wrapped


WRAPPERS = {
    "custom_vjp": with_own_rule,
    "optimize_remat": lambda fn: with_own_rule(fn, optimize_remat=True),
    "a rule that recomputes": recomputing,
    "custom_vmap": with_own_batching,
    "composite": lambda fn: lax.composite(fn, "my.layers"),
}
if hasattr(xla_metadata, "xla_metadata_call"):
    WRAPPERS["xla_metadata_call"] = lambda fn: xla_metadata.xla_metadata_call(fn, group="1")
_compute_on = getattr(compute_on, "compute_on2", compute_on.compute_on)  # JAX 0.12 dropped the 2
WRAPPERS["compute_on"] = lambda fn: _compute_on(fn, compute_type="device", out_memory_spaces=jax.memory.Space.Device)
HAVE_NO_DERIVATIVE = ("custom_vmap", "composite", "compute_on")


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_changes_neither_the_plan_nor_the_result(name):
    def program(layers):
        def loss(params, x):
            return jnp.mean((layers(params, x) @ params["head"]) ** 2)

        return loss if name in HAVE_NO_DERIVATIVE else jax.value_and_grad(loss)

    wrapped, plain = program(WRAPPERS[name](layers)), program(layers)
    assert formats(wrapped, PARAMS, X) == formats(plain, PARAMS, X)
    got, want = (jax.jit(st.autoscale(fn, policy="fp8", strict=True))(PARAMS, X) for fn in (wrapped, plain))
    assert l2_error(got, want) < 0.01


def test_a_head_after_layers_that_we_cannot_see_is_still_the_last_layer():
    exported = jax.export.export(jax.jit(layers))(PARAMS, X)
    plan = st.plan(lambda params, x: exported.call(params, x) @ params["head"], "fp8")(PARAMS, X)
    assert [row["reason"] for row in plan.products] == ["is the last layer"]
    assert [row["primitive"] for row in plan.kernels] == ["call_exported"]


def test_a_decay_that_is_carried_through_a_scan_is_saved_exactly():
    def loss(params):
        decay = jax.nn.sigmoid(X @ params["first"] / 100 + params["bias"])
        start = decay, jnp.ones_like(decay)
        (_, h), _ = lax.scan(lambda carry, gate: ((carry[0] * gate, carry[1] * carry[0]), None), start, jnp.ones(2048))
        return h.mean()

    params = PARAMS | {"bias": np.float32([6.5])}
    assert l2_error(jax.jit(st.grad(loss, policy="fp8"))(params)["bias"], jax.grad(loss)(params)["bias"]) < 0.01


def test_no_batch_is_taken_for_a_weight():
    rows = X * np.where(np.arange(16) == 0, 1e6, 1).astype(np.float32)[:, None]

    def merged(params, batch):
        y = batch["x"] @ (params["first"] + params["second"] @ params["head"])
        return jnp.sum(y[1:] ** 2), y[1:]

    for fn, x in [(jax.grad(merged, 1, has_aux=True), rows), (merged, st.as_scaled_array(rows))]:
        got = st.asarray(jax.jit(st.autoscale(fn, policy="fp8"))(PARAMS, {"x": x})[1])
        assert l2_error(got, merged(PARAMS, {"x": rows})[1]) < 0.1


def test_a_batch_of_group_sizes_ignores_unused_rows():
    experts, sizes = jnp.ones((2, 1, 16, 16)), np.int32([[6], [6]])
    is_used = (np.arange(16) < 6)[:, None]
    x, dy = (np.stack([np.where(is_used, size * X, np.float32(1e3))] * 2) for size in (1, 1e-4))
    gradient = jax.vmap(jax.grad(lambda w, x, sizes, dy: jnp.sum(lax.ragged_dot(x, w, sizes) * dy)))
    got = st.asarray(jax.jit(st.autoscale(gradient, policy="fp8"))(experts, x, sizes, dy))
    assert l2_error(got[0, 0], 1e-4 * X[:6].T @ X[:6]) < 0.01


def test_a_forward_sum_within_groups_keeps_a_small_group():
    numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    x = X * np.where(np.arange(16) < 8, 1e-7, 1).astype(np.float32)[:, None]
    sums = st.autoscale(lambda p: lax.ragged_dot_general(p["a"], p["b"], np.int32([8, 8]), numbers), policy="fp8")
    assert 0.01 < l2_error(st.asarray(jax.jit(sums)({"a": x, "b": -x}))[0], -x[:8].T @ x[:8]) < 0.1


def chunked_cross_entropy(loop):
    """Its backward rule computes the logits and the softmax again."""
    labels = np.eye(16, dtype=np.float32).reshape(2, 8, 16)

    @jax.jit
    def log_probabilities(h, w):
        return jax.nn.log_softmax(h @ w)

    @jax.custom_vjp
    def loss(h, w):
        return loop(lambda h, y: -jnp.sum(log_probabilities(h, w) * y), h.reshape(2, 8, 16), labels).sum()

    def backward(saved, g):
        h, w = saved

        def chunk(h, y):
            gradient = g * (jnp.exp(log_probabilities(h, w)) - y)
            return gradient @ w.T, h.T @ gradient

        dh, dw = loop(chunk, h.reshape(2, 8, 16), labels)
        return dh.reshape(h.shape), dw.sum(0)

    loss.defvjp(lambda h, w: (loss(h, w), (h, w)), backward)
    return loss


LOOPS = {
    "scan": lambda fn, *chunks: lax.map(lambda each: fn(*each), chunks),
    "unrolled": lambda fn, *chunks: jax.tree.map(lambda *xs: jnp.stack(xs), *map(fn, *chunks)),
}


@pytest.mark.parametrize("grad", [jax.grad, st.grad])
@pytest.mark.parametrize("name", LOOPS)
def test_a_chunked_loss_with_its_own_backward_rule_has_the_stock_plan(name, grad):
    def gradient(loss):
        return grad(lambda params: loss(layers(params, X), params["head"]))

    chunked, stock = (
        gradient(chunked_cross_entropy(LOOPS[name])),
        gradient(lambda h, w: -jax.nn.log_softmax(h @ w).trace()),
    )
    assert formats(chunked, PARAMS) == formats(stock, PARAMS)
    assert {row["reason"] for row in st.plan(chunked, "fp8")(PARAMS).products if row["layer"] == "second"} == {"policy"}
    got, want = (jax.jit(st.autoscale(fn, policy="fp8"))(PARAMS) for fn in (chunked, stock))
    assert l2_error(got, want) < 0.05


def preconditioned():
    """It also multiplies two matrices of its state, which no gradient has reached yet."""

    def update(grads, state, params=None):
        return jax.tree.map(lambda g, basis: (basis @ basis.T) @ g, grads, state), state

    return optax.GradientTransformation(lambda params: params, update)


@pytest.mark.parametrize("policy", ["fp8", st.Policy.of("fp16").override({"first": "fp8"})], ids=["fp8", "override"])
@pytest.mark.parametrize("tx", [optax.contrib.muon(0.1), preconditioned()], ids=["muon", "preconditioned"])
def test_an_optimizers_own_matmuls_run_as_written(tx, policy):
    def step(params, opt_state):
        grads = jax.grad(lambda params: jnp.mean((layers(params, X) @ params["head"]) ** 2))(params)
        return grads, tx.update(grads, opt_state, params)[0]

    grads, updates = jax.jit(st.autoscale(step, policy=policy))(PARAMS, tx.init(PARAMS))
    assert l2_error(grads, step(PARAMS, tx.init(PARAMS))[0]) > 0.01
    assert l2_error(updates, tx.update(grads, tx.init(PARAMS), PARAMS)[0]) < 1e-5


def test_a_preconditioner_that_is_only_stored_for_the_next_step_runs_as_written():
    tx = optax.GradientTransformation(
        lambda params: params, lambda grads, roots, params: (grads, jax.tree.map(lambda x: x @ x.T, roots))
    )

    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda params: layers(params, X).sum())(state.params))

    state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    assert l2_error(jax.jit(st.autoscale(step, policy="fp8"))(state).opt_state, step(state).opt_state) < 1e-5


def test_the_next_step_of_a_loop_is_no_optimizer():
    def step(params, _):
        targets = layers(params, X)
        grads = jax.grad(lambda params: jnp.mean((layers(params, -X) @ params["head"] - targets) ** 2))(params)
        return jax.tree.map(lambda w, g: w - g @ g.T @ g, params, grads), None

    rows = st.plan(lambda params: lax.scan(step, params, length=3)[0], "fp8")(PARAMS).products
    assert [row["reason"] == "follows the gradient" for row in rows] == [False] * 10 + [True] * 6
