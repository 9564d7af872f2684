"""Every optimizer, under every preset, moves the weights as far and the same way as it does in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scaled_training as st
from support import PRESETS, normal

STEPS, SHAPE = 2000, (8, 40)  # the last axis ends in a short block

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


def movements(step, state):
    """Where each kind of gradient moves the weights, which come first in the state."""
    train = jax.jit(lambda state, grads: jax.lax.scan(lambda state, grad: (step(state, grad), None), state, grads)[0])
    return np.array([(np.asarray(train(state, grads)[0]) - np.asarray(state[0])).ravel() for grads in gradients()])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_move_as_far_as_in_float32(name):
    tx, weights = OPTIMIZERS[name], jnp.asarray(0.1 * normal(0, *SHAPE))

    def plain_step(state, grad):
        update, opt_state = tx.update(grad, state[1], state[0])
        return state[0] + update, opt_state

    def narrow_step(state, grad):
        new = state[1].apply_gradients(grads=grad)
        return new.params, new

    want = movements(plain_step, (weights, tx.init(weights)))
    for policy in PRESETS:
        state = st.TrainState.create(apply_fn=None, params=weights, tx=tx, policy=policy)
        got = movements(narrow_step, (state.params, state))
        distance, wanted_distance = np.linalg.norm(got, axis=1), np.linalg.norm(want, axis=1)
        np.testing.assert_allclose(distance, wanted_distance, rtol=0.1, err_msg=policy)
        assert np.min(np.sum(got * want, axis=1) / (distance * wanted_distance)) > 0.9, policy
