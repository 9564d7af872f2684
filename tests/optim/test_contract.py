"""Every optimizer, under every preset, moves the weights as far and the same way as it does in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scaled_training as st
from support import normal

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


def train(step, state):
    """For each kind of gradient: how far the weights move, which come first in the state, and each update."""
    run = jax.jit(lambda state, grads: jax.lax.scan(step, state, grads))
    ends, updates = zip(*(run(state, grads) for grads in gradients()), strict=True)
    moved = np.array([np.asarray(end[0]) - np.asarray(state[0]) for end in ends])
    return moved.reshape(3, -1), np.reshape(updates, (3, STEPS, -1))


def cosines(a, b):
    return np.sum(a * b, axis=-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


# The error in the distance, and the least cosine of an update. The other presets store as one of these does.
BOUNDS = {"fp32": (0.1, 0.99), "bf16": (0.1, 0.95), "fp16": (0.1, 0.95), "fp8": (0.1, 0.85), "fp8_minimal": (0.2, 0.3)}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_move_as_in_float32(name):
    tx, weights = OPTIMIZERS[name], jnp.asarray(0.1 * normal(0, *SHAPE))

    def plain_step(state, grad):
        update, opt_state = tx.update(grad, state[1], state[0])
        return (state[0] + update, opt_state), update

    def narrow_step(carry, grad):
        state = carry[1]
        new = state.apply_gradients(grads=grad)
        return (new.params, new), state.tx.update(grad, state.opt_state, state.params)[0]

    want, wanted_updates = train(plain_step, (weights, tx.init(weights)))
    for policy, (tolerance, least_cosine) in BOUNDS.items():
        state = st.TrainState.create(apply_fn=None, params=weights, tx=tx, policy=policy)
        got, updates = train(narrow_step, (state.params, state))
        np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (got, want)), rtol=tolerance, err_msg=policy)
        assert cosines(got, want).min() > 0.9, policy
        assert cosines(updates, wanted_updates).min() > least_cosine, policy
