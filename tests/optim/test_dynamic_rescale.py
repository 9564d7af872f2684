"""`optim.dynamic_rescale` as an Optax transformation, without a train state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scaled_training as st
from support import E5M2, assert_same_bits, l2_error, normal, scaled, values

PARAMS = values(scaled({"kernel": normal(0, 8, 32), "bias": normal(1, 32)}))
GRADS = {name: x + normal(2, 12, *x.shape) for name, x in PARAMS.items()}
SCHEDULE = optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 12)


def train(tx, params, apply_updates, **extra_args):
    def step(carry, inputs):
        index, grads = inputs
        updates, state = tx.update(grads, carry[1], carry[0], **extra_args)
        return (apply_updates(carry[0], updates, step=index), state), None

    return jax.jit(lambda *carry: jax.lax.scan(step, carry, (np.arange(12), GRADS))[0])(params, tx.init(params))


def train_plain(tx, params=PARAMS, **extra_args):
    return train(tx, params, lambda params, updates, step: optax.apply_updates(params, updates), **extra_args)


def moved(params):
    return jax.tree.map(np.subtract, values(params), PARAMS)


# Each takes a function that wraps the optimizer inside it.
COMBINATIONS = {
    "chain": lambda wrap: optax.chain(optax.clip_by_global_norm(1), wrap(optax.adam(SCHEDULE))),
    "masked": lambda wrap: optax.masked(wrap(optax.adam(0.1)), {"kernel": True, "bias": False}),
    "partition": lambda wrap: optax.partition(
        {"a": wrap(optax.adamw(0.1)), "b": wrap(optax.sgd(0.1, 0.9))}, {"kernel": "a", "bias": "b"}
    ),
    "inject_hyperparams": lambda wrap: optax.inject_hyperparams(lambda rate: wrap(optax.adam(rate)))(rate=SCHEDULE),
    "MultiSteps": lambda wrap: optax.MultiSteps(wrap(optax.adam(0.1)), 3),
    "apply_if_finite": lambda wrap: optax.apply_if_finite(wrap(optax.adam(0.1)), 3),
    "plateau": lambda wrap: optax.chain(wrap(optax.adam(0.1)), optax.contrib.reduce_on_plateau(patience=2)),
}


@pytest.mark.parametrize("position", ["around", "inside"])
@pytest.mark.parametrize("name", COMBINATIONS)
def test_it_combines_with_the_rest_of_optax(name, position):
    def wrap(tx):
        return st.optim.dynamic_rescale(tx, policy="fp8")

    extra_args = {"value": 1.0} if name == "plateau" else {}
    plain = COMBINATIONS[name](lambda tx: tx)
    tx, start = (wrap(plain), scaled(PARAMS)) if position == "around" else (COMBINATIONS[name](wrap), PARAMS)
    params, state = train(tx, start, st.optim.apply_updates, **extra_args)
    assert 1e-4 < l2_error(moved(params), moved(train_plain(plain, **extra_args)[0])) < 0.1
    types = {x.dtype.name for x in jax.tree.leaves(state) if x.ndim == 2}
    assert types >= ({"float8_e4m3fn", "float8_e5m2"} if position == "around" else {"bfloat16"})


@pytest.mark.parametrize(
    "tx",
    [
        optax.MultiSteps(optax.sgd(0.1), 5),
        optax.chain(optax.sgd(0.1), optax.ema(0.99)),
        optax.adagrad(0.1),
        optax.contrib.schedule_free(optax.sgd(0.1), 0.1),
    ],
)
def test_accumulators_and_copies_of_the_parameters_are_not_degraded(tx):
    _, state = train(st.optim.dynamic_rescale(tx, "fp8"), PARAMS, st.optim.apply_updates)
    assert all(x.dtype.itemsize == 4 for x in jax.tree.leaves(state) if x.ndim)
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=2e-6), state.inner_state, train_plain(tx)[1])


def test_lookaheads_slow_weights_are_not_degraded():
    tx, start = optax.lookahead(optax.sgd(0.1, 0.9), 4, 0.5), optax.LookaheadParams.init_synced(PARAMS)
    params, _ = train(st.optim.dynamic_rescale(tx, "fp16"), scaled(start), st.optim.apply_updates)
    assert l2_error(moved(params.slow), moved(train_plain(tx, start)[0].slow)) < 2e-3


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_gradient_gives_zero_updates_and_is_counted(bad):
    tx = st.optim.dynamic_rescale(optax.adamw(0.1), "fp8")
    update = jax.jit(tx.update)
    _, before = update(PARAMS, tx.init(PARAMS), PARAMS)
    updates, after = update({**PARAMS, "bias": np.where(np.arange(32) == 5, bad, PARAMS["bias"])}, before, PARAMS)
    assert not any(np.any(x) for x in jax.tree.leaves(updates))
    assert_same_bits(after.inner_state, before.inner_state)
    assert (before.skipped_steps, after.skipped_steps) == (0, 1)


def test_a_zero_gradient_gives_adam_a_zero_update():
    tx = st.optim.dynamic_rescale(optax.adam(0.1), "fp8")
    zeros = scaled(np.zeros(4, np.float32))
    np.testing.assert_array_equal(jax.jit(tx.update)(zeros, tx.init(zeros))[0], 0)


def test_a_large_gradient_is_clipped_and_not_zeroed():
    tx, gradient = optax.clip_by_global_norm(1), scaled(np.float32([300]))
    for wrapped in (tx._replace(update=st.autoscale(tx.update)), st.optim.dynamic_rescale(tx)):
        np.testing.assert_allclose(values(jax.jit(wrapped.update)(gradient, wrapped.init(gradient))[0]), [1], rtol=1e-6)


@pytest.mark.parametrize("update", [optax.apply_updates, lambda p, g: jax.tree.map(lambda p, g: p - 0.1 * g, p, g)])
def test_leafwise_updates_of_scaled_parameters_fail_loudly(update):
    params = scaled(PARAMS)
    with pytest.raises(ValueError, match="ScaledArray"):
        update(params, jax.eval_shape(st.grad(lambda params: params["bias"].sum()), params))


def test_a_moments_own_dtype_is_kept():
    tx = optax.apply_if_finite(optax.adam(0.1, mu_dtype=jnp.bfloat16), 3)
    state = train(st.optim.dynamic_rescale(tx, "fp8", packed=True), PARAMS, st.optim.apply_updates)[1]
    adam = state.inner_state.inner_state[0]
    assert (adam.mu["bias"].dtype, adam.nu["bias"].data.dtype) == (jnp.bfloat16, E5M2)


def test_users_can_name_their_own_moments():
    class State(NamedTuple):
        velocity: jax.Array
        total: jax.Array

    def update(grads, state, params):
        return grads, State(0.9 * state.velocity + grads, state.total + grads)

    def initial_state():
        tx = optax.GradientTransformation(lambda params: State(params * 0, params * 0), update)
        return jax.eval_shape(st.optim.dynamic_rescale(tx, "fp8").init, PARAMS["bias"]).inner_state

    assert initial_state().velocity.dtype == jnp.float32
    st.optim.register_moments(State, first=["velocity"])
    state = initial_state()
    assert (state.velocity.dtype, state.total.dtype) == (jnp.bfloat16, jnp.float32)
    with pytest.raises(ValueError, match="Its fields are: velocity, total"):
        st.optim.register_moments(State, second=["speed"])
