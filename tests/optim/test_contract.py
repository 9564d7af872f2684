"""Every optimizer, under every preset, moves the weights as far and the same way as it does in float32."""

import functools

import jax
import numpy as np
import optax
import pytest

import scaled_training as st
from support import normal

STEPS, SHAPE = 2000, (8, 40)  # the last axis ends in a short block
WEIGHTS = 0.1 * normal(0, *SHAPE)

# LAMB and Adafactor multiply their rate by the size of the weights, which is 0.1.
OPTIMIZERS = {
    "sgd": optax.sgd(1e-2, momentum=0.9),
    "adam": optax.adam(1e-4),
    "adamw": optax.adamw(1e-4, weight_decay=0.1),
    "nadam": optax.nadam(1e-4),
    "amsgrad": optax.amsgrad(1e-4),
    "adabelief": optax.adabelief(1e-4),
    "lion": optax.lion(1e-4),
    "lamb": optax.lamb(1e-3),
    "adafactor": optax.adafactor(1e-3, min_dim_size_to_factor=8),
    "adagrad": optax.adagrad(1e-2),
    "rmsprop": optax.rmsprop(1e-4),
    "muon": optax.contrib.muon(1e-3),
}


@functools.cache
def gradients():
    """Steady, sparse and spiking gradients, along the first axis."""
    rng = np.random.default_rng(0)
    steady = 0.01 * (normal(1, *SHAPE) + 0.5 * normal(2, STEPS, *SHAPE))
    sparse = steady * (rng.random(steady.shape) < 0.05)
    spiking = steady * np.where(rng.random((STEPS, 1, 1)) < 0.005, 300, 1)
    return np.float32([steady, sparse, spiking])


def train(step, state):
    """For each kind of gradient: how far the weights move, which come first in the state, and each update."""
    run = jax.jit(lambda state, grads: jax.lax.scan(step, state, grads))
    ends, updates = zip(*(run(state, grads) for grads in gradients()), strict=True)
    moved = np.array([np.asarray(end[0]) - np.asarray(state[0]) for end in ends])
    return moved.reshape(3, -1), np.reshape(updates, (3, STEPS, -1))


def cosines(a, b):
    return np.sum(a * b, axis=-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def relative_error(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def run_plain(tx):
    def step(state, grad):
        update, opt_state = tx.update(grad, state[1], state[0])
        return (state[0] + update, opt_state), update

    return train(step, (WEIGHTS, tx.init(WEIGHTS)))


def run_narrow(tx, policy):
    def step(carry, grad):
        state = carry[1]
        new = state.apply_gradients(grads=grad)
        return (new.params, new), state.tx.update(grad, state.opt_state, state.params)[0]

    state = st.TrainState.create(apply_fn=None, params=WEIGHTS, tx=tx, policy=policy)
    return train(step, (state.params, state))


# The error in the distance, the least cosine of an update, and the least mean of those cosines. Just after a spike, 4
# bits leave little of a block's other entries, so there only the mean is tight. The other presets store as these do.
BOUNDS = {
    "bf16": (0.1, 0.95, 0.95),
    "fp16": (0.1, 0.95, 0.95),
    "fp8": (0.1, 0.85, 0.9),
    "fp8_minimal": (0.2, 0.3, 0.78),
}


def check(run, reference, policy):
    (got, updates), (want, wanted_updates) = run, reference
    tolerance, least_cosine, least_mean = BOUNDS[policy]
    np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (got, want)), rtol=tolerance, err_msg=policy)
    assert cosines(got, want).min() > 0.9, policy
    assert cosines(updates, wanted_updates).min() > least_cosine, policy
    assert cosines(updates, wanted_updates).mean(axis=1).min() > least_mean, policy


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_move_as_in_float32(name):
    tx = OPTIMIZERS[name]
    reference = run_plain(tx)
    for got, want in zip(run_narrow(tx, "fp32"), reference, strict=True):
        assert relative_error(got, want).max() < 1e-5
    for policy in BOUNDS:
        check(run_narrow(tx, policy), reference, policy)


def test_the_loosest_bounds_fail_an_adam_with_a_wrong_decay():
    reference = run_plain(OPTIMIZERS["adam"])
    for wrong in ({"b1": 0.5}, {"b1": 0.99}, {"b2": 0.9}):
        with pytest.raises(AssertionError):
            check(run_plain(optax.adam(1e-4, **wrong)), reference, "fp8_minimal")
