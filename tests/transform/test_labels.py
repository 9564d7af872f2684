"""The rules by which values are labelled, as docs/design.md states them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import scaled_training as st
from scaled_training.transform.autoscale import Transform
from scaled_training.transform.observer import Observer
from support import MLP, assert_same_bits, classification, l2_error, normal, scaled

X = normal(0, 16, 16)
PARAMS = {name: normal(seed, 16, 16) / 4 for seed, name in enumerate(["first", "second", "head"], 1)}


def hidden(params, x):
    return jnp.tanh(jnp.tanh(x @ params["first"]) @ params["second"])


def logits(params, x):
    return hidden(params, x) @ params["head"]


def formats(fn, *args, policy="fp8"):
    """The operands' formats in each layer's products."""
    found = {}
    for row in st.plan(fn, policy)(*args).products:
        found.setdefault(row["layer"], set()).update([row["lhs"], row["rhs"]])
    return found


def saliency(h):
    return jax.grad(jax.nn.logsumexp)(lax.stop_gradient(h))


@pytest.mark.parametrize(("log", "is_returned"), [(jnp.median, False), (jnp.median, True), (saliency, True)])
def test_a_value_that_is_not_trained_on_changes_no_gradient(log, is_returned):
    def loss(params, log):
        h = hidden(params, X)
        logged = log(h)
        return jnp.mean((h @ params["head"]) ** 2), logged if is_returned else None

    gradient = jax.jit(st.grad(loss, has_aux=True, policy="fp8"), static_argnums=1)
    assert_same_bits(gradient(PARAMS, log)[0], gradient(PARAMS, lambda h: None)[0])


def test_a_median_that_is_trained_on_gets_its_bits():
    gradient = st.grad(lambda params: jnp.mean(logits(params, X)) + jnp.median(X @ params["first"]))
    assert "float16" in formats(gradient, PARAMS)["first"]


def test_a_logged_value_in_a_carry_changes_no_gradient():
    def loss(stack, log):
        def layer(carry, w):
            x = carry[0] + jnp.tanh(carry[0] @ w)
            return (x, carry[1] + log(x)), None

        (x, logged), _ = lax.scan(layer, (X, 0.0), stack)
        return jnp.mean(x**2), logged

    gradient, stack = jax.jit(st.grad(loss, has_aux=True, policy="fp8"), static_argnums=1), np.stack([*PARAMS.values()])
    assert_same_bits(gradient(stack, lambda x: jnp.median(x) + jnp.sin(x).sum())[0], gradient(stack, lambda x: 0.0)[0])


LOSSES = {
    "softmax": lambda y: -jax.nn.log_softmax(y)[:, 0].mean(),
    "sigmoid": lambda y: optax.sigmoid_binary_cross_entropy(y, X > 0).mean(),
    "squares": lambda y: jnp.vdot(y - X, y - X),
    "linear": jnp.sum,
    "pooled": lambda y: jnp.sum((jax.nn.one_hot(jnp.arange(16) // 4, 4).T @ y) ** 2),
    "contrastive": lambda y: -jax.nn.log_softmax(y[:8] @ y[8:].T).trace(),
}
EVALUATIONS = {
    "logits": logits,
    "accuracy": lambda params, x: jnp.mean(jnp.argmax(logits(params, x), -1) == 0),
    "a sampler": lambda params, x: lax.fori_loop(0, 3, lambda _, x: x - logits(params, x), x),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_last_layer_has_16_bits_whatever_the_loss(name):
    found = formats(jax.grad(lambda params: LOSSES[name](logits(params, X))), PARAMS)
    assert (found["second"], found["head"]) == ({"e4m3", "e5m2"}, {"bfloat16"})


@pytest.mark.parametrize("grad", [jax.grad, st.grad])
def test_a_recomputed_layer_has_its_originals_bits(grad):
    def loss(params):
        h = jax.checkpoint(lambda params: jnp.tanh(X @ params["first"]) @ params["first"] @ params["second"])(params)
        return jax.checkpoint(lambda params, h: jnp.tanh(h @ params["head"]).sum())(params, h)

    narrow = {"e4m3", "e5m2"}
    assert formats(grad(loss), PARAMS) == {"first": narrow, "second": narrow, "head": {"bfloat16"}}


@pytest.mark.parametrize("name", EVALUATIONS)
def test_the_last_layer_has_trainings_bits_at_evaluation(name):
    assert formats(EVALUATIONS[name], PARAMS, X) == {"first": {"e4m3"}, "second": {"e4m3"}, "head": {"bfloat16"}}


def test_returned_logits_are_as_near_as_bfloat16_allows():
    features, got = jax.jit(st.autoscale(lambda p, x: (hidden(p, x), logits(p, x)), policy="fp8"))(PARAMS, X)
    assert 1e-3 < l2_error(got, np.asarray(features) @ PARAMS["head"]) < 4e-3


def test_a_lone_matmul_and_a_scanned_stack_follow_the_policy():
    assert formats(lambda p, x: x @ p["head"], PARAMS, X) == {"head": {"e4m3"}}
    stack = {"stack": np.stack([*PARAMS.values()])}
    assert formats(lambda p, x: lax.scan(lambda x, w: (x @ w, None), x, p["stack"]), stack, X) == {"stack": {"e4m3"}}


ROWS = np.eye(2, dtype=np.float32)[np.arange(20001) % 2]
COUNTS = {
    "einsum": lambda rows: jnp.einsum("te,t->e", rows, jnp.ones(len(rows))),
    "a matrix": lambda rows: jnp.diag(rows.T @ rows),
    "two products": lambda rows: jnp.maximum(rows.T @ rows, 0) @ jnp.ones((2, 1)),
    "in a loop": lambda rows: lax.map(lambda part: part.T @ part, rows.reshape(3, -1, 2)).sum((0, 1)),
}


@pytest.mark.parametrize("policy", ["bf16", "fp8"])
@pytest.mark.parametrize("name", COUNTS)
def test_what_becomes_an_integer_is_exact(name, policy):
    count = jax.jit(st.autoscale(lambda rows: COUNTS[name](rows).astype(jnp.int32), policy=policy))
    assert count(ROWS).ravel().tolist() == [10001, 10000]


def test_a_count_that_is_trained_on_and_logged_is_exact():
    def loss(gain, experts):
        counts = jnp.einsum("te,t->e", jax.nn.one_hot(experts, 2), jnp.ones(len(experts)))
        return jnp.sum(gain * counts), counts.astype(jnp.int32)

    got = jax.jit(st.grad(loss, has_aux=True, policy="fp8"))(np.ones(2, np.float32), np.arange(20001) % 2)
    assert [x.tolist() for x in got] == [[10001, 10000]] * 2


QKV = {name: normal(seed, 16, 16) / 4 for seed, name in enumerate("qkv")}
WIDE_K = st.Policy.of("fp8").override({"k": "fp32"})
WRAPPERS = {
    "plain": lambda fn: fn,
    "checkpoint": jax.checkpoint,
    "scan": lambda fn: lambda p, x: lax.map(lambda rows: fn(p, rows), x.reshape(2, 8, 16)).sum(),
}


def gated(params, x):
    q, k, v = [x @ params[name] for name in "qkv"]
    return jnp.sum(jnp.tanh(q) * k * v)


@pytest.mark.parametrize("grad", [jax.grad, st.grad])
@pytest.mark.parametrize("name", WRAPPERS)
def test_each_backward_product_has_its_twins_name_and_format(name, grad):
    def norms(params):
        return jnp.stack([jnp.linalg.norm(x) for x in jax.tree.leaves(grad(WRAPPERS[name](gated))(params, X))])

    backward = [row for row in st.plan(norms, WIDE_K)(QKV).products if row["direction"] == "backward"]
    assert [(row["layer"], row["rhs"] == "float32") for row in backward] == [("v", False), ("k", True), ("q", False)]
    only_k = st.plan(lambda params: jnp.linalg.norm(grad(WRAPPERS[name](gated))(params, X)["k"]), WIDE_K)(QKV)
    assert [row["layer"] for row in only_k.products if row["direction"] == "backward"] == ["k"]


def test_an_ambiguous_override_is_an_error_and_tags_resolve_it():
    def norm(grad):
        def loss(q, params):
            return gated({**params, "q": q["q"]}, X)

        return lambda params: jnp.linalg.norm(grad(loss)({"q": params["q"]}, params)["q"])

    with pytest.raises(ValueError, match=r"test_labels.py:\d+.* any of q, k, v.*st\.grad"):
        st.plan(norm(jax.grad), WIDE_K)(QKV)
    assert st.plan(norm(st.grad), WIDE_K)(QKV).products[-1]["layer"] == "q"
    assert st.plan(norm(jax.grad), "fp8")(QKV).products[-1]["reason"] == "policy"


def test_tagging_leaves_aux_that_is_no_array_as_it_is():
    aux = {"mode": "train", "type": jnp.float16, "count": 2**40}
    assert st.grad(lambda params: (logits(params, X).sum(), aux), has_aux=True, policy="fp8")(PARAMS)[1] == aux


def test_an_override_reaches_a_plain_weight_that_an_adapter_is_merged_into():
    policy = st.Policy.of("fp8").override({"head": "fp32"})
    assert formats(lambda p, x: x @ (p["head"] + p["first"] @ p["second"]), PARAMS, X, policy=policy)["head"] == {
        "float32"
    }


def test_results_beside_a_train_state_are_plain():
    def step(state, x, totals):
        losses = jnp.mean(logits(state.params, x) ** 2, -1)
        return state, losses, {"total": totals["total"] + losses}

    state = st.TrainState.create(apply_fn=None, params=PARAMS, tx=optax.sgd(0.1), policy="fp8")
    new, losses, totals = jax.jit(st.autoscale(step))(state, X, scaled({"total": X[0]}))
    assert isinstance(new.params["head"], st.ScaledArray)
    assert all(isinstance(x, jax.Array) and x.dtype == jnp.float32 for x in (losses, totals["total"]))
    np.testing.assert_array_equal(jax.tree.map(jnp.add, losses, losses), 2 * np.asarray(losses))


def test_results_beside_an_optimizers_state_or_an_nnx_model_are_plain():
    tx, model = st.optim.dynamic_rescale(optax.sgd(0.1, 0.9), "fp8"), nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    nnx.update(model, scaled(nnx.state(model)))
    assert isinstance(st.autoscale(model, "fp8")(X), jax.Array)

    def step(params, opt_state):
        return optax.apply_updates(params, params), opt_state, logits(params, X)

    params, _, outputs = jax.eval_shape(st.autoscale(step, "fp8"), scaled(PARAMS), jax.eval_shape(tx.init, PARAMS))
    assert isinstance(params["head"], st.ScaledArray) and isinstance(outputs, jax.ShapeDtypeStruct)


@pytest.mark.parametrize(
    "name", ["restrict_scope", "strict_scope", "policy_scope_0", "conv_transpose(3x3)", "jvp(x)", "transpose"]
)
def test_a_users_scope_is_only_a_name(name):
    unknown = jax.extend.core.Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    with st.policy_scope("fp32"):  # so that there is a scope with that number
        fn = jax.named_scope(name)(lambda x: unknown.bind(x @ x))
    (row,) = st.plan(fn, "fp8")(X).products
    assert (row["layer"], row["direction"], row["lhs"], row["rhs"]) == (name, "forward", "e4m3", "e4m3")


def raises_its_own_error(x):
    raise ValueError("the batch is empty")


@pytest.mark.parametrize("fail", [raises_its_own_error, lambda x: x @ x[:3]])
def test_a_function_that_fails_has_run_once(fail):
    params = {"w": X.astype(jnp.bfloat16)}
    state, calls = st.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.1), policy="fp8"), []
    with pytest.raises((ValueError, TypeError)):
        st.autoscale(lambda state: fail(calls.append(1) or state.params["w"]))(state)
    assert calls == [1]


def arrays_in(x, seen):
    """The arrays that can be reached from plain data."""
    if isinstance(x, jax.Array | np.ndarray):
        return [x]
    if id(x) in seen or isinstance(x, type):
        return []
    seen[id(x)] = x
    if dataclasses.is_dataclass(x):
        x = [getattr(x, field.name) for field in dataclasses.fields(x)]
    parts = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else []
    return [array for part in parts for array in arrays_in(part, seen)]


def test_a_plan_holds_no_arrays_and_emitting_leaves_it_as_it_was():
    class Looking(Observer):
        def planned(self, plan, labels):
            self.plan, self.before = plan, repr(plan)

    params, loss = classification(MLP(), X)
    observer, closed_over = Looking(), jnp.asarray(X)
    jax.eval_shape(Transform(st.Policy.of("fp8"), observer=observer)(jax.grad(lambda p: loss(p, closed_over))), params)
    assert any(node.is_constant and node.shape for step in observer.plan.program.steps for node in step.inputs)
    assert not arrays_in(observer.plan, {})
    assert repr(observer.plan) == observer.before


def test_a_gain_that_is_written_as_an_einsum_is_not_rounded():
    def loss(params):
        return jnp.sum(jnp.tanh(jnp.einsum("...k,k->...k", params["x"], params["gain"])))

    params = {"x": X, "gain": 1 + normal(1, 16) / 50}
    assert l2_error(jax.jit(st.grad(loss, policy="fp8"))(params), jax.grad(loss)(params)) < 1e-6
