"""Code that picks a state's leaves and computes with them gets what it would from plain Optax and plain arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from clu import parameter_overview
from flax.training.train_state import TrainState
from jax.experimental import multihost_utils

import scaled_training as st
from support import assert_same_bits, l2_error, normal

PARAMS = {"kernel": 0.1 * normal(0, 16, 40), "bias": 0.1 * normal(1, 40)}
GRADS = [{name: 0.01 * (x + 0.1 * normal(seed, *x.shape)) for name, x in PARAMS.items()} for seed in range(2, 8)]
PLAIN = optax.adamw(1e-2)
WRAPPED = {policy: st.optim.dynamic_rescale(PLAIN, policy) for policy in ("fp8", "fp16")}


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_matrix(x):
    return x.ndim > 1


def edited(tree, edit, picks=is_float, *others):
    return jax.tree.map(lambda x, *rest: edit(x, *rest) if picks(x) else x, tree, *others)


@functools.cache
def update_of(tx):
    return jax.jit(lambda grads, state: tx.update(grads, state, PARAMS))


def trained(tx, grads=GRADS[:3]):
    return functools.reduce(lambda state, each: update_of(tx)(each, state)[1], grads, tx.init(PARAMS))


def assert_goes_on_alike(state, plain_state, tx=WRAPPED["fp8"]):
    got, state = update_of(tx)(GRADS[3], state)
    assert l2_error(got, update_of(PLAIN)(GRADS[3], plain_state)[0]) < 0.01
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.ndim} == {"bfloat16"} and state.skipped_steps == 0


def test_a_trainers_moments_are_the_same_plain_arrays_under_every_preset():
    def described(tx):
        state = jax.eval_shape(tx.init, PARAMS)
        return [
            (keys, x.shape, x.dtype.name) for keys, x in jax.tree.leaves_with_path(getattr(state, "inner_state", state))
        ]

    want = [(keys, shape, "bfloat16" if shape else dtype) for keys, shape, dtype in described(PLAIN)]
    for policy in set(st.Policy.presets()) - {"fp32", "fp8_compact", "fp8_minimal"}:
        assert described(st.optim.dynamic_rescale(PLAIN, policy)) == want, policy
    assert described(st.optim.dynamic_rescale(PLAIN, "fp32")) == described(PLAIN)
    for policy in ("fp8_compact", "fp8_minimal"):
        assert described(st.optim.dynamic_rescale(PLAIN, policy)) == described(
            st.optim.dynamic_rescale(PLAIN, policy, True)
        )


def test_replicas_may_average_their_moments():
    def train(tx):
        def step(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), edited(state, lambda x: jax.lax.pmean(x, "x"))), None

        grads = jax.tree.map(lambda *x: np.stack(x * 2), *GRADS)
        return jax.pmap(lambda _: jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), grads)[0][0], "x")(np.zeros(4))

    got, want = (jax.tree.map(np.subtract, train(tx), PARAMS) for tx in (WRAPPED["fp8"], PLAIN))
    assert 1e-5 < l2_error(got, want) < 0.01


def test_two_states_may_be_averaged_and_a_moment_has_its_norm():
    ours, plain = ([trained(tx), trained(tx, GRADS[:2:-1])] for tx in (WRAPPED["fp8"], PLAIN))
    assert_goes_on_alike(*(edited(a, lambda x, y: (x + y) / 2, is_float, b) for a, b in (ours, plain)))
    norm = optax.tree.norm(optax.tree.get(ours[0], "mu"))
    assert float(norm) == pytest.approx(float(optax.tree.norm(plain[0][0].mu)), rel=0.01)


# Each takes a leaf and a number near 1.
EDITS = [
    lambda x, c: (x * c).astype(x.dtype),
    lambda x, c: x * np.float32(c),
    lambda x, c: jnp.clip(x, -c * 1e-4, c * 1e-4).astype(x.dtype),
    lambda x, c: x * (np.arange(x.size).reshape(x.shape) % 3 > 0),
    lambda x, c: jnp.full_like(x, c * 1e-3),
    lambda x, c: jnp.zeros_like(x),
    lambda x, c: jnp.abs(x),
    lambda x, c: jnp.flip(x),
    lambda x, c: (x + c * 1e-6).astype(x.dtype),
    lambda x, c: x.astype(jnp.float32).astype(x.dtype),
]


@pytest.mark.parametrize("picks", [lambda x: True, is_float, is_matrix], ids=["all", "floats", "matrices"])
def test_random_leafwise_edits_act_as_on_plain_optax(picks):
    rng = np.random.default_rng(0)
    for _ in range(15):
        tx = WRAPPED[rng.choice(list(WRAPPED))]
        states = [trained(each) for each in (tx, PLAIN)]
        for edit in rng.choice(EDITS, 2):
            number = float(rng.uniform(0.5, 2))

            def keeping_counts_whole(x, edit=edit, number=number):
                return edit(x, number) if is_float(x) else edit(x, number).astype(x.dtype)

            states = [edited(state, keeping_counts_whole, picks) for state in states]
        assert_goes_on_alike(*states, tx)


def test_orbax_alone_moves_a_trainers_state_between_presets(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", trained(WRAPPED["fp16"]))
        checkpointer.wait_until_finished()
        assert_goes_on_alike(checkpointer.restore(tmp_path / "saved", WRAPPED["fp8"].init(PARAMS)), trained(PLAIN))


def create(params=PARAMS, policy="fp8", **options):
    return st.TrainState.create(apply_fn=None, params=params, tx=PLAIN, policy=policy, **options)


def step(state):
    return state.apply_gradients(grads=GRADS[0])


def step_in_a_branch(state):
    return jax.lax.cond(state.step >= 0, step, lambda state: state, state)


@pytest.fixture(scope="module")
def states():
    """Made and stepped in each way that stores a parameter."""
    fresh, assigned = create(), create()
    assigned.params["kernel"][0] = 0.3
    replaced = [fresh.replace(params=each) for each in (PARAMS, edited(fresh.params, lambda x: x * jnp.ones(40)))]
    transforms = step, st.autoscale(step), st.autoscale(step_in_a_branch)
    made_inside = jax.jit(st.autoscale(create, policy="fp8"))(st.as_scaled_array(PARAMS))
    assert jax.tree.structure(made_inside.params) == jax.tree.structure(fresh.params)
    stepped = [jax.jit(each)(fresh) for each in transforms] + [jax.jit(st.autoscale(step))(x) for x in replaced]
    return [fresh, assigned, made_inside, create(policy="fp16", frozen="kernel"), *stepped]


def test_a_parameters_data_is_its_value(states):
    for state in states:
        assert (state.params["kernel"].data.dtype, state.params["bias"].data.dtype) == (np.float16, np.float32)
        floats = [np.float32(leaf) for leaf in jax.tree.leaves(state.params) if is_float(leaf)]
        assert_same_bits(floats, st.tree.leaves(state.params))
        assert l2_error(state.params["bias"], PARAMS["bias"]) < 0.2


PARAMETER_EDITS = {
    "halve": lambda x: x * 0.5,
    "fill": lambda x: jnp.full_like(x, 0.1),
    "clip": lambda x: jnp.clip(x, -0.01, 0.01),
    "prune": lambda x: jnp.where(np.arange(40) % 2 == 0, 0, x),
    "grow": lambda x: jnp.concatenate([x, jnp.full_like(x, -0.01)]),
}


@pytest.mark.parametrize("picks", [is_float, is_matrix])
def test_code_that_picks_parameters_leaves_gets_their_values(states, picks):
    params = states[-1].params
    plain = st.asarray(params)
    for name, edit in PARAMETER_EDITS.items():
        assert l2_error(st.asarray(edited(params, edit, picks)), edited(plain, edit, picks)) < 5e-4, name
    got, want = (sum(jnp.sum(x**2) for x in jax.tree.leaves(tree) if picks(x)) for tree in (params, plain))
    assert float(got) == pytest.approx(float(want), rel=1e-3)


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e20])
def test_a_scale_is_out_of_reach_and_a_parameter_of_any_size_trains(size):
    params = {"kernel": np.float32(size * PARAMS["kernel"])}
    state = st.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1.0), policy="fp8")
    assert (state.params["kernel"].scale == 1) == (size in (0, 1))
    np.testing.assert_allclose(
        edited(state.params, lambda x: x * 0.5)["kernel"], params["kernel"] / 2, atol=size * 1e-4
    )
    for number in (0.1, 3):
        filled = jax.tree.map(lambda x, number=number: jnp.full_like(x, number), state.params)
        np.testing.assert_array_equal(filled["kernel"], np.float16(number))
    for grads in (1e-12 * PARAMS["kernel"], 1e12 * PARAMS["kernel"]):
        want = np.float64(state.params["kernel"]) - grads
        assert l2_error(state.apply_gradients(grads={"kernel": grads}).params, want) < 1e-3


@pytest.mark.parametrize("options", [{"frozen": "kernel"}, {"policy": "fp8_minimal"}])
def test_picking_the_matrices_of_8_bit_parameters_is_refused(options):
    params = create(**options).params
    with pytest.raises((TypeError, ValueError), match=r"use st\.tree"):
        sum(jnp.sum(x**2) for x in jax.tree.leaves(params) if x.ndim > 1)
    with pytest.raises((TypeError, ValueError), match=r"use st\.tree"):
        edited(params, PARAMETER_EDITS["clip"], is_matrix)


def test_a_float16_convolution_keeps_the_bits_of_a_kernel_whose_data_is_small():
    x, kernel = normal(0, 2, 8, 6, 6), 0.002 * normal(1, 4, 8, 3, 3)

    def convolve(params):
        return jax.lax.conv(x, params["kernel"], (1, 1), "VALID")

    assert (
        l2_error(st.autoscale(convolve)(create({"kernel": kernel}, "fp16").params), convolve({"kernel": kernel})) < 2e-3
    )


@pytest.mark.parametrize("transform", [lambda step: step, st.autoscale])
@pytest.mark.parametrize("packed", [False, True])
def test_moments_that_are_edited_in_float32_go_back_into_their_form(packed, transform):
    tx = st.optim.dynamic_rescale(PLAIN, "fp8", packed=True)
    fresh = TrainState.create(apply_fn=None, params=PARAMS, tx=tx).replace(step=np.int32(0)) if packed else create()
    plain_state = trained(PLAIN)
    new = jax.jit(transform(step))(fresh.replace(opt_state=fresh.opt_state._replace(inner_state=plain_state)))
    assert jax.tree.structure(new) == jax.tree.structure(fresh)
    assert [x.dtype for x in jax.tree.leaves(new)] == [x.dtype for x in jax.tree.leaves(fresh)]
    updates, want = update_of(PLAIN)(GRADS[0], plain_state)
    assert l2_error(st.tree.map(np.subtract, new.params, fresh.params), updates) < 0.02
    assert 0.005 < l2_error(st.asarray(new.opt_state.inner_state[0].mu), want[0].mu) < 0.06


def test_tools_that_need_plain_arrays_take_the_values(states):
    params = st.asarray(states[0].params)
    assert_same_bits(jax.tree.map(lambda x: x[0], multihost_utils.process_allgather(params)), params)
    assert_same_bits(multihost_utils.broadcast_one_to_all(params), params)
    assert "Total: 680" in parameter_overview.get_parameter_overview(params)
    function = jax.jit(st.autoscale(lambda params: params["kernel"] @ params["bias"], policy="fp16"))
    exported = jax.export.deserialize(jax.export.export(function)(params).serialize())
    assert l2_error(exported.call(params), PARAMS["kernel"] @ PARAMS["bias"]) < 2e-3
