"""Narrow moments keep small gradients moving, and keep the steps their length."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import scaled_training as st
from support import assert_same_bits, l2_error, normal


def updates(tx, grads, policy=None, packed=True):
    tx, weights = tx if policy is None else st.optim.dynamic_rescale(tx, policy, packed), jnp.ones(grads.shape[1:])

    def step(state, grad):
        return tx.update(grad, state, weights)[::-1]

    return np.asarray(jax.jit(lambda grads: jax.lax.scan(step, tx.init(weights), grads)[1])(grads), np.float64)


def test_adam_moves_every_weight_of_a_gradient_that_spans_eight_decades():
    state = st.TrainState.create(apply_fn=None, params=jnp.zeros((2, 5)), tx=optax.adam(1e-3), policy="fp16")
    grads = np.float32([[1e6, 10, 1, 0.1, 0.01]] * 2)
    state = jax.jit(lambda s: jax.lax.fori_loop(0, 1000, lambda _, s: s.apply_gradients(grads=grads), s))(state)
    np.testing.assert_allclose(state.params, -1, rtol=0.02)


NARROWED = {
    "adam": optax.adam(1e-3),
    "adabelief": optax.adabelief(1e-3),
    "adamax": optax.adamax(1e-3),
    "amsgrad": optax.amsgrad(1e-3),
    "lion": optax.lion(1e-3, weight_decay=0),
    "novograd": optax.novograd(1e-3),
    "rmsprop": optax.rmsprop(1e-3, momentum=0.9),
    "sgd": optax.sgd(1e-3, 0.9),
    "yogi": optax.yogi(1e-3),
}


@pytest.mark.parametrize("name", NARROWED)
def test_far_neighbours_move_as_in_float32(name):
    noise = np.float32([0, 0.5]).reshape(2, 1, 1) * normal(0, 1000, 2, 8, 2)  # steady gradients, and noisy ones
    for policy, ratio in (("fp16", 1e6), ("fp8", 1e5)):
        grads = (1 + noise) * np.float32([ratio, 1]) * 2 ** np.linspace(0, 1, 8, dtype=np.float32)[:, None]
        got, want = (updates(NARROWED[name], grads, each).sum(0) for each in (policy, None))
        np.testing.assert_allclose(got.mean(1), want.mean(1), rtol=0.1, err_msg=policy)
        # In 8 bits the second moment's noise moves each entry by about 8%, whatever its neighbours.
        np.testing.assert_allclose(got, want, rtol=0.01 if policy == "fp16" else 0.3, err_msg=policy)


@pytest.mark.parametrize("tx", [optax.adam(1.0), optax.adamax(1.0)], ids=["adam", "adamax"])
def test_rounding_noise_does_not_change_the_steps_length(tx):
    grads = normal(0, 5000, 8, 64)
    grads[:200] *= 30

    def lengths(policy, packed=True):
        return np.sqrt(np.mean(updates(tx, grads, policy, packed).reshape(10, -1) ** 2, axis=1))

    want = lengths(None)
    np.testing.assert_allclose(lengths("fp8", packed=False), want, rtol=0.01)
    np.testing.assert_allclose(lengths("fp8"), want, rtol=0.1)
    np.testing.assert_allclose(lengths("fp8_compact"), want, rtol=0.2)


NEEDS_AN_ARGUMENT = optax.GradientTransformationExtraArgs(
    optax.init_empty_state, lambda updates, state, params, *, gain, **_: (gain * updates, state)
)


@pytest.mark.parametrize(
    ("tx", "bits"),
    [
        (optax.adamw(1.0), [8, 8]),
        (optax.inject_hyperparams(optax.adam)(1.0), [8, 8]),
        (optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.adam(1.0)), 3), [8, 8]),
        (optax.adamax(1.0), [8, 32]),
        (optax.yogi(1.0), [8, 32]),
        (optax.chain(optax.adamax(1.0), optax.scale_by_backtracking_linesearch(2)), [8, 32]),
        (optax.chain(optax.adam(1.0), optax.scale_by_zoom_linesearch(2)), [8, 8]),
        (optax.chain(optax.adamax(1.0), NEEDS_AN_ARGUMENT), [32, 32]),
        (optax.adabelief(1.0), [16, 8]),
        (optax.contrib.muon(1.0), [16]),
        (optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(1.0, momentum=0.9), 2), [8]),
        (optax.inject_hyperparams(optax.adam)(1.0, b1=optax.linear_schedule(0.8, 1, 9)), [8, 8]),
        (optax.trace(jnp.float32(0.9), nesterov=True), [8]),
        *((optax.trace(decay), [32]) for decay in (1.0, jnp.float32(1), np.float32(-1), 1.01, jnp.ones((4, 4)))),
        (optax.MultiSteps(optax.trace(1.0), 2), [32]),
        (optax.inject_hyperparams(optax.trace)(1.0), [32]),
        (optax.inject_hyperparams(optax.trace)(optax.linear_schedule(0.9, 1, 9)), [32]),
    ],
)
def test_only_what_is_known_to_decay_is_quantized(tx, bits):
    state = jax.eval_shape(lambda: st.optim.dynamic_rescale(tx, "fp8").init(st.as_scaled_array(jnp.ones((4, 4)))))
    leaves = jax.tree.leaves(state, lambda x: isinstance(x, st.ScaledArray))
    assert [x.format.bits for x in leaves if isinstance(x, st.ScaledArray)] == bits


@pytest.mark.parametrize("tx", [optax.trace(jnp.float32(1)), optax.inject_hyperparams(optax.trace)(1.0)])
def test_a_sum_is_exact(tx):
    grads = normal(0, 100, 4, 8)
    for packed in (False, True):
        np.testing.assert_array_equal(updates(tx, grads, "fp8", packed), updates(tx, grads))


@pytest.mark.parametrize("transform", [jax.jit, lambda fn: jax.jit(st.autoscale(fn))])
@pytest.mark.parametrize(
    ("tx", "skipped"),
    [
        (optax.chain(optax.zero_nans(), optax.sgd(1.0, 0.9)), 0),
        (optax.chain(optax.stateless_with_tree_map(lambda x, _: jnp.nan_to_num(x)), optax.sgd(1.0)), 0),
        (optax.apply_if_finite(optax.sgd(1.0, 0.9), 3), 1),
        (optax.MultiSteps(optax.sgd(1.0), 1, should_skip_update_fn=optax.skip_not_finite), 1),
    ],
)
def test_an_optimizer_that_deals_with_nan_gets_to(transform, tx, skipped):
    params, grads = jnp.zeros(2), np.float32([np.nan, 1])
    state = st.TrainState.create(apply_fn=None, params=params, tx=tx, policy="fp8")
    state = transform(lambda state: state.apply_gradients(grads=grads))(state)
    want, plain_state = tx.update(grads, tx.init(params), params)
    jax.tree.map(
        np.testing.assert_array_equal, st.asarray((state.params, state.opt_state.inner_state)), (want, plain_state)
    )
    assert state.skipped_steps == skipped


@pytest.mark.parametrize("policy", ["fp8", "fp8_minimal"])
def test_what_it_lets_through_is_still_skipped(policy):
    tx = optax.chain(optax.zero_nans(), optax.adam(1.0))
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    before = step(st.TrainState.create(apply_fn=None, params=normal(0, 3, 5), tx=tx, policy=policy), normal(1, 3, 5))
    after = step(before, np.full((3, 5), np.inf, np.float32))
    assert_same_bits((after.params, after.opt_state.inner_state), (before.params, before.opt_state.inner_state))
    assert after.skipped_steps == 1


@pytest.mark.parametrize("is_ours", [True, False], ids=["train state", "plain parameters"])
def test_muon_moves_as_in_float32_though_its_matmuls_amplify_the_small_singular_values(is_ours):
    left, right = (np.linalg.qr(normal(seed, 64, 64))[0] for seed in (0, 1))
    grads = np.float32(left / np.arange(1, 65) @ right + 1e-4 * normal(2, 100, 64, 64))
    tx, params = optax.contrib.muon(1e-3), {"w": 0.1 * normal(3, 64, 64)}

    def moved(state):
        def step(state, grads):
            return state.apply_gradients(grads={"w": grads}), None

        return st.tree.map(np.subtract, jax.lax.scan(step, state, grads)[0].params, state.params)

    cls = st.TrainState if is_ours else TrainState
    got = moved(cls.create(apply_fn=None, params=params, tx=st.optim.dynamic_rescale(tx, "fp8")))
    assert 1e-3 < l2_error(got, moved(TrainState.create(apply_fn=None, params=params, tx=tx))) < 0.05
