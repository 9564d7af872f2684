from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState as PlainTrainState

import scaled_training as st
from scaled_training.core.xla import scheduling
from support import (
    MLP,
    PRESETS,
    TOKENS,
    Transformer,
    assert_same_bits,
    classification,
    l2_error,
    normal,
    scaled,
    values,
)

X = normal(0, 16, 8)
PARAMS, LOSS = classification(MLP(), X)


def create(policy, tx=None, params=PARAMS, cls=st.TrainState, **fields):
    return cls.create(apply_fn=MLP().apply, params=params, tx=tx or optax.adamw(1e-2), policy=policy, **fields)


def explicit_step(state, x):
    loss, grads = st.value_and_grad(LOSS, policy=state.policy)(state.params, x)
    return state.apply_gradients(grads=grads), loss


def flax_step(state, x):
    loss, grads = jax.value_and_grad(LOSS)(state.params, x)
    return state.apply_gradients(grads=grads), loss


def train(step, state, steps=10):
    """Compiled ahead of time, so a state whose structure or types changed would be refused."""
    compiled, losses = jax.jit(step).lower(state, X).compile(), []
    for _ in range(steps):
        state, loss = compiled(state, X)
        losses.append(float(loss))
    return state, losses


@pytest.fixture(scope="module")
def float32_losses():
    state = PlainTrainState.create(apply_fn=None, params=PARAMS, tx=optax.adamw(1e-2))
    return train(flax_step, state.replace(step=np.int32(0)))[1]


@pytest.mark.parametrize(
    ("policy", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02), ("fp16", 2e-3), ("fp8", 0.05), ("mxfp8", 0.05)]
)
def test_both_forms_of_the_step_agree_and_follow_float32(policy, tolerance, float32_losses):
    state = create(policy)
    (first, first_losses), (second, second_losses) = train(explicit_step, state), train(st.autoscale(flax_step), state)
    np.testing.assert_allclose(first_losses, float32_losses, rtol=tolerance)
    np.testing.assert_allclose(second_losses, first_losses, rtol=tolerance / 10)
    assert l2_error(second.params, first.params) <= tolerance / 10
    assert first.step == second.step == 10


def repeat(state, gradient, steps):
    step = jax.jit(lambda state: jax.lax.fori_loop(0, steps, lambda _, s: s.apply_gradients(grads=gradient), state))
    return step(state)


@pytest.mark.parametrize("policy", ["bf16", "fp16", "fp8"])
def test_small_increments_are_not_rounded_away(policy):
    ones = np.ones((64, 64), np.float32)
    state = repeat(create(policy, optax.adam(1e-4), ones), -ones, 2000)
    adam = values(state.opt_state.inner_state[0])
    assert adam.nu.mean() == pytest.approx(1 - 0.999**2000, rel=0.02)
    assert adam.mu.mean() == pytest.approx(-1, rel=0.02)
    assert values(repeat(create(policy, optax.sgd(1e-4), ones), -ones, 2000).params).mean() == pytest.approx(
        1.2, rel=0.005
    )


SIZES = {"fp32": 12, "bf16": 6, "fp16": 6, "fp8_compact": 3.0625, "fp8_minimal": 2.09375}


@pytest.mark.parametrize(("policy", "size"), [(policy, SIZES.get(policy, 4.0625)) for policy in PRESETS])
def test_bytes_per_parameter(policy, size):
    params, _ = classification(Transformer(width=128), TOKENS)
    state = jax.eval_shape(lambda: create(policy, params=params))
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((state.params, state.opt_state)))
    vectors = sum(x.size for x in jax.tree.leaves(params) if x.ndim == 1)  # They and their moments are float32.
    matrices = sum(x.size for x in jax.tree.leaves(params)) - vectors
    assert size <= (held - 12 * vectors) / matrices <= size + 0.01


def test_creating_a_state_holds_no_float32_moments():
    params = scaled({"a": normal(0, 256, 256), "b": normal(1, 256, 256)})
    memory = jax.jit(st.optim.dynamic_rescale(optax.adam(1), "fp8").init).lower(params).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2.2 * 2 * 256 * 256


@pytest.mark.parametrize("transform", [lambda step: step, st.autoscale])
def test_a_skipped_step_changes_only_the_counters(transform):
    step = jax.jit(transform(lambda state, grads: state.apply_gradients(grads=grads)))
    before = step(create("fp8", params=PARAMS["head"]), scaled(PARAMS["head"]))
    after = step(before, scaled({**PARAMS["head"], "bias": np.float32([1, np.inf, 1, 1])}))
    assert_same_bits((after.params, after.opt_state.inner_state), (before.params, before.opt_state.inner_state))
    assert (after.step, after.skipped_steps, before.skipped_steps) == (2, 1, 0)


def test_multi_steps_accumulates_over_narrow_weights():
    tx = optax.MultiSteps(optax.adam(1e-2), 2)
    plain = PlainTrainState.create(apply_fn=None, params=PARAMS, tx=tx).replace(step=np.int32(0))
    got = train(st.autoscale(flax_step), create("fp16", tx))[1]
    np.testing.assert_allclose(got, train(flax_step, plain)[1], rtol=2e-3)
    assert got[0] == got[1] > got[2]


def test_a_subclasss_fields_stay_as_they_are():
    class State(st.TrainState):
        batch_stats: Any
        key: jax.Array

    @st.autoscale
    def step(state):
        mean = state.batch_stats + state.params["head"]["bias"]
        return state.apply_gradients(grads=state.params, batch_stats=mean, key=jax.random.fold_in(state.key, 1))

    state = jax.eval_shape(lambda: create("fp8", cls=State, batch_stats=jnp.zeros(4), key=jax.random.key(0)))
    new = jax.eval_shape(step, state)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert new.batch_stats.dtype == jnp.float32


def test_serialization_is_bit_for_bit_and_refuses_another_policy():
    fresh = create("fp8", params=PARAMS["head"])
    state = repeat(fresh, PARAMS["head"], 3)
    saved = serialization.to_bytes(state)
    assert_same_bits(serialization.from_bytes(fresh, saved), state)
    with pytest.raises(ValueError, match="the policy that it was saved under"):
        serialization.from_bytes(create("fp16", params=PARAMS["head"]), saved)


def test_parameters_go_back_into_the_stock_model():
    state = create("fp16")
    want = MLP().apply({"params": PARAMS}, X)
    assert l2_error(MLP().apply({"params": st.asarray(state.params)}, X), want) < 1e-3
    assert (
        l2_error(jax.jit(st.autoscale(state.apply_fn, policy=state.policy))({"params": state.params}, X), want) < 1e-3
    )


@pytest.mark.parametrize("policy", PRESETS)
def test_a_step_needs_no_implicit_promotion(policy):
    def step(params):
        state = create(policy, optax.sgd(0.1, 0.9), params)
        return state.apply_gradients(grads=st.grad(LOSS, policy=policy)(state.params, X))

    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(step, PARAMS).step.dtype == jnp.int32


def test_a_wrapped_optimizer_is_not_wrapped_again():
    tx = st.optim.dynamic_rescale(optax.sgd(0.1), policy="fp8")
    state = jax.eval_shape(lambda: create(None, tx))
    assert state.tx is tx and state.policy == st.Policy.of("fp8")
    with pytest.raises(ValueError, match="Name the policy once"):
        create("fp16", tx)


@pytest.mark.parametrize("form", [explicit_step, st.autoscale(flax_step)])
def test_the_hints_for_large_tensors_change_no_bit(form, monkeypatch):
    state = create("fp16")
    want, _ = train(lambda *args: form(*args), state, steps=3)
    monkeypatch.setattr(scheduling, "LARGE", 32)  # the matrices
    assert "scaled_training_wait_for" in str(jax.make_jaxpr(lambda *args: form(*args))(state, X))
    assert_same_bits(train(lambda *args: form(*args), state, steps=3)[0], want)


def test_under_fp8_a_weights_gradient_is_rounded_to_bfloat16():
    got = jax.jit(st.grad(LOSS, policy="fp8"))(PARAMS, X)["hidden"]["kernel"]
    assert got.dtype == jnp.float32 and 1e-2 < l2_error(got, jax.grad(LOSS)(PARAMS, X)["hidden"]["kernel"]) < 0.15
    np.testing.assert_array_equal(got, np.asarray(got).astype(jnp.bfloat16).astype(np.float32))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("form", ["explicit", "autoscale"])
def test_a_model_that_needs_its_16_bit_parameters_sees_them(dtype, form):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(8, param_dtype=dtype)(x), None

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    params = jax.jit(model.init)(jax.random.key(0), X.astype(dtype), None)["params"]

    def loss(params):
        return jnp.mean(model.apply({"params": params}, X.astype(dtype), None)[0].astype(jnp.float32) ** 2)

    def step(state):
        value, grads = (st.value_and_grad if form == "explicit" else jax.value_and_grad)(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    start = create("fp16", optax.sgd(1e-4), params)
    step, state = jax.jit(step if form == "explicit" else st.autoscale(step)).lower(start).compile(), start
    want, gradient = jax.jit(jax.value_and_grad(loss))(params)
    assert step(state)[1] == pytest.approx(float(want), rel=0.01)
    for _ in range(100):  # each step is far below bfloat16's spacing
        state, _ = step(state)
    moved = st.tree.map(lambda new, old: (old - new) * 100, state.params, start.params)
    assert l2_error(moved, jax.tree.map(lambda x: x.astype(jnp.float32), gradient)) < 0.3


@pytest.mark.parametrize("transform", [lambda step: step, st.autoscale])
def test_parameters_that_are_replaced_in_float32_are_narrow_after_the_next_step(transform):
    tx = optax.sgd(0.1)
    state = jax.eval_shape(lambda: create("fp8", tx, frozen="hidden"))
    new, _ = jax.eval_shape(transform(explicit_step), state.replace(params=PARAMS), X)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert [x.dtype for x in jax.tree.leaves(new)] == [x.dtype for x in jax.tree.leaves(state)]


def test_a_copy_of_the_parameters_is_an_exact_reference_model():
    def loss(params, reference):
        ratio = MLP().apply({"params": params}, X) - MLP().apply({"params": reference}, X)
        return -jax.nn.log_sigmoid(ratio).mean(), ratio

    params = create("fp8").params
    _, ratio = jax.jit(st.grad(loss, has_aux=True))(params, jax.tree.map(jnp.copy, params))
    assert jnp.abs(ratio).max() < 1e-4
