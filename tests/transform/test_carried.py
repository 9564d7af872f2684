"""State that users carry from call to call themselves. Each change is too small for float16 to see."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState as PlainTrainState

import scaled_training as st
from support import E4M3, normal, scaled, values, worst_error

STEPS = 1000
ONES = {"w": np.ones((32, 32), np.float32)}
GRADS = {"w": -ONES["w"]}
AVERAGE = 1.25 - 0.25 * 0.999**STEPS


def repeat(step, *state):
    """Compiled ahead of time, so a result that isn't held as its argument was is refused."""
    compiled = jax.jit(st.autoscale(step)).lower(*state).compile()
    for _ in range(STEPS):
        state = compiled(*state)
    return state


def create(cls=st.TrainState, policy="fp16", **fields):
    return cls.create(apply_fn=None, params={"w": 1.25 * ONES["w"]}, tx=optax.sgd(1.0), policy=policy, **fields)


@pytest.mark.parametrize("select", [lambda tree: tree, lambda tree: tree["w"]])
def test_a_plain_average_beside_a_train_state(select):
    def step(state, average):
        return state, optax.incremental_update(select(state.params), average, 1e-3)

    np.testing.assert_allclose(jax.tree.leaves(repeat(step, create(), select(ONES))[1]), AVERAGE, rtol=1e-4)


def test_plain_optax_on_scaled_parameters():
    tx = optax.sgd(1e-5, momentum=0.9)

    def step(params, opt_state, average):
        updates, opt_state = tx.update(GRADS, opt_state)
        params = optax.apply_updates(params, updates)
        return params, opt_state, optax.incremental_update(params, average, 1e-3)

    params, _, average = repeat(step, scaled(ONES), tx.init(ONES), ONES)
    np.testing.assert_allclose(values(params)["w"], 1.1, atol=0.04)
    assert values(params)["w"].mean() == pytest.approx(1.1, abs=0.005)
    assert average["w"].mean() == pytest.approx(1.036, abs=0.005)


def test_flaxs_own_train_state():
    state = PlainTrainState.create(apply_fn=None, params=ONES, tx=st.optim.dynamic_rescale(optax.adam(1e-4)))
    (state,) = repeat(lambda state: (state.apply_gradients(grads=GRADS),), state.replace(step=np.int32(0)))
    np.testing.assert_allclose(state.params["w"], 1.1, atol=0.005)


def test_a_scaled_field_that_the_step_reads_again():
    class State(st.TrainState):
        target: Any

    def step(state, _):
        target = optax.incremental_update(state.params, state.target, 1e-3)
        return state.replace(target=target, step=state.step + 1), jnp.sum(target["w"] * state.params["w"])

    state, _ = repeat(step, create(State, target=scaled(ONES)), np.float32(0))
    assert values(state.target)["w"].mean() == pytest.approx(AVERAGE, abs=0.005)


def test_states_of_one_class_keep_their_own_formats():
    def step(*states):
        return [state.replace(params={"w": state.params["w"] * 0.5}) for state in states]

    results = jax.eval_shape(st.autoscale(step, policy="fp16"), create(), create(policy="fp32"))
    assert [state.params["w"].data.dtype for state in results] == [jnp.float16, jnp.float32]


@pytest.mark.parametrize("order", [1, -1])
def test_nnx_models_of_one_class_keep_their_own_formats(order):
    narrow, plain = (nnx.Linear(32, 32, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)) for _ in range(2))
    nnx.update(narrow, scaled(nnx.state(narrow)))

    @nnx.jit
    @st.autoscale
    def step(*models):
        for model in models:
            model.kernel[...] += 1e-4

    for _ in range(STEPS):
        step(*(narrow, plain)[::order])
    np.testing.assert_allclose(plain.kernel[...], 1.1, rtol=1e-4)
    np.testing.assert_allclose(values(narrow.kernel.get_value()), 1.1, atol=0.04)


INCREMENT = np.float32(1.25e-4)
ACCUMULATORS = {
    "at.add": lambda total, x: total.at[np.arange(32)].add(x),
    "at.set": lambda total, x: total.at[0].set(total[0] + x[0]),
    "clipped": lambda total, x: jnp.clip(total + x, 0, 9),
    "decayed by a vector": lambda total, x: total * np.linspace(0.9999, 1, 32, dtype=np.float32) + x,
    "restacked": lambda total, x: jnp.stack([row + x[0] for row in total]),
    "root of squares": lambda total, x: jnp.sqrt(total**2 + 2 * x),
}


@pytest.mark.parametrize("hold", [values, scaled])
@pytest.mark.parametrize("name", ACCUMULATORS)
def test_an_accumulator_however_it_is_written(name, hold):
    def step(count, weights, totals):
        return count + 1, weights, {"total": ACCUMULATORS[name](totals["total"], weights["w"] * INCREMENT)}

    want = {"total": ONES["w"]}
    got = values(repeat(step, np.int32(0), scaled(ONES), hold(want))[2])["total"]
    plain_step = jax.jit(step)
    for _ in range(STEPS):
        want = plain_step(0, ONES, want)[2]
    assert want["total"][0].mean() > 1.05
    np.testing.assert_allclose(got[0].mean(), want["total"][0].mean(), atol=1e-4 if hold is values else 0.01)


@pytest.mark.parametrize("hold", [values, scaled])
def test_a_second_result_under_the_same_keys_does_not_stall_the_update(hold):
    @jax.jit
    @st.autoscale
    def step(weights, totals):
        total = totals["total"] + weights["w"] * INCREMENT
        return {"total": total / 7}, {"total": total}

    totals = hold({"total": ONES["w"]})
    for _ in range(STEPS):
        _, totals = step(scaled(ONES), totals)
    np.testing.assert_allclose(values(totals)["total"], 1.125, rtol=1e-3)


def test_gradients_and_products_are_not_taken_for_updates():
    def fn(x, weights):
        return jax.grad(lambda weights: jnp.sum((x @ weights["w"]) ** 2))(weights), {"w": x @ weights["w"]}

    for result in jax.eval_shape(st.autoscale(fn), scaled(ONES["w"]), ONES):
        assert result["w"].data.dtype == jnp.float16


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: lambda *args: jax.lax.cond(True, fn, fn, *args)])
def test_two_optimizers_keep_their_own_formats(wrap, order):
    txs = [st.optim.dynamic_rescale(optax.adam(0.1), policy) for policy in ("fp8", "fp32")][::order]
    states = [tx.init(ONES) for tx in txs]

    def step(states):
        return [tx.update(GRADS, state)[1] for tx, state in zip(txs, states, strict=True)][::-1]

    got, want = jax.jit(st.autoscale(wrap(step), policy="fp16"))(states), jax.jit(step)(states)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]
    assert worst_error(got[order == -1], want[order == -1]) < 1e-6


def test_a_new_optimizer_state_keeps_its_own_format():
    narrow, wide = (st.optim.dynamic_rescale(optax.adam(0.1), policy) for policy in ("fp8", "fp32"))
    _, new = jax.eval_shape(st.autoscale(lambda state: (state, wide.init(ONES))), narrow.init(ONES))
    assert new.inner_state[0].mu["w"].dtype == jnp.float32


@pytest.mark.parametrize(
    ("fn", "hold"),
    [
        (lambda params, x: x + x @ params["w"], lambda x: x),
        (lambda params, x: x * params["w"] + 1e-2, lambda x: x),
        (lambda params, batch: {"x": batch["x"] + jnp.tanh(batch["x"] @ params["w"])}, lambda x: {"x": x}),
        (lambda params, batch: {"x": batch["x"] + jnp.ones((32, 32)) @ params["w"]}, lambda x: {"x": x}),
        (lambda params, batch: {"x": jax.nn.softmax(batch["x"])}, lambda x: {"x": x}),
    ],
)
def test_an_8_bit_input_does_not_narrow_a_result(fn, hold):
    params, x = create().params, hold(st.as_scaled_array(normal(0, 32, 32), E4M3))
    got = jax.jit(st.autoscale(fn))(params, x)
    assert (got["x"] if isinstance(got, dict) else got).data.dtype == jnp.float16
    assert worst_error(got, fn(*st.asarray((params, x)))) < 2e-3


def test_an_update_that_goes_through_a_matmul_is_not_rounded_away():
    x, start = normal(0, 16, 16), scaled({"w": normal(1, 16, 16)})

    def descend(step, params):
        return jax.lax.scan(lambda params, _: (step(params), None), params, length=200)[0]["w"]

    def step(params):
        return {"w": params["w"] - 2e-6 * x.T @ (x @ params["w"])}

    got, want = values(descend(st.autoscale(step), start)), descend(step, values(start))
    moved, wanted = got - values(start)["w"], want - values(start)["w"]
    assert np.vdot(moved, wanted) / np.vdot(wanted, wanted) == pytest.approx(1, abs=0.1)
