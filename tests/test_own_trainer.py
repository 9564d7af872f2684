"""`dynamic_rescale` and `autoscale` in a trainer that knows nothing of them. Its parameters stay plain arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import scaled_training as st
from support import PRESETS, assert_same_bits, has_fp8_products, l2_error, normal

MESH = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
X, Y = normal(0, 16, 32), normal(1, 16, 64)


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(("dtype", "transform"), [(jnp.bfloat16, st.autoscale), (jnp.float16, lambda step: step)])
def test_16_bit_weights_keep_their_small_updates(dtype, transform):
    start = {"own": jnp.asarray(normal(2, 64, 64), dtype)}
    state = TrainState.create(apply_fn=None, params=start, tx=st.optim.dynamic_rescale(optax.adam(1e-5), "fp8"))
    step = transform(lambda state: state.apply_gradients(grads={"own": -jnp.ones((64, 64), dtype)}))
    state = jax.jit(lambda state: jax.lax.fori_loop(0, 300, lambda _, state: step(state), state))(state)
    assert state.params["own"].dtype == dtype
    assert np.mean(np.float32(state.params["own"]) - np.float32(start["own"])) == pytest.approx(3e-3, rel=0.06)
    assert nbytes((state.params, state.opt_state)) / 64**2 == pytest.approx(6, abs=0.004)


def test_a_16_bit_update_has_its_parameters_type_and_needs_the_parameters():
    tx, params = st.optim.dynamic_rescale(optax.sgd(0.1), "bf16"), jnp.asarray(normal(0, 256), jnp.bfloat16)
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    assert updates.dtype == jnp.bfloat16  # Equinox adds it without a cast
    np.testing.assert_array_equal(np.float32(params + updates), np.float32(params) + np.float32(updates))
    with pytest.raises(ValueError, match=r"tx\.update\(grads, opt_state, params\)"):
        jax.eval_shape(tx.update, params, tx.init(params))


def wrapped(tx):
    return st.optim.dynamic_rescale(tx, "fp8")


ONES = {"kernel": jnp.ones((32, 32), jnp.bfloat16)}


def step_on_ones(state):
    return state.apply_gradients(grads=ONES)


@pytest.mark.parametrize("part", [optax.scale_by_adam(), optax.scale_by_lion(), optax.trace(0.9), optax.identity()])
def test_16_bit_parameters_refuse_an_optimizer_that_is_wrapped_without_its_learning_rate(part):
    tx = optax.chain(wrapped(part), optax.scale(-1e-4))
    for init in (tx.init, jax.jit(tx.init)):
        with pytest.raises(ValueError, match=r"no learning rate.*Wrap the whole chain"):
            init(ONES)


@pytest.mark.parametrize(
    "later", [optax.scale(1e-4), optax.ema(0.9), optax.add_decayed_weights(-1e-4), optax.clip_by_global_norm(1e-3)]
)
def test_a_step_may_not_change_the_update_of_a_16_bit_parameter(later):
    state = TrainState.create(apply_fn=None, params=ONES, tx=optax.chain(wrapped(optax.adam(1.0)), later))
    with pytest.raises(ValueError, match=r"changes an update.*Wrap the whole chain"):
        jax.eval_shape(st.autoscale(step_on_ones), state)


def test_the_whole_chain_moves_them_also_inside_multi_steps():
    chain = optax.chain(optax.scale_by_adam(), optax.scale(-1e-4))
    tx = optax.apply_if_finite(optax.MultiSteps(wrapped(chain), 2), 1)
    state = TrainState.create(apply_fn=None, params=ONES, tx=tx)
    state = jax.lax.fori_loop(0, 2000, lambda _, state: st.autoscale(step_on_ones)(state), state)
    assert np.float32(state.params["kernel"]).mean() == pytest.approx(0.9, abs=0.003)


def test_with_one_line_a_run_switches_to_8_bits_and_back():
    def loss(params):
        return jnp.mean((jnp.tanh(X @ params["hidden"]) @ params["head"] - Y) ** 2)

    def step(state):
        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value, grads

    def train(*steps):
        state = TrainState.create(apply_fn=None, params=params, tx=tx).replace(step=np.int32(0))
        for each in steps:
            new, value, grads = each(state)
            assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, state)
            assert l2_error(new.params, update(state, grads).params) < 1e-6  # The optimizer ran as written.
            state = new
        return float(value)

    params, tx = {"hidden": normal(2, 32, 32) / 6, "head": normal(3, 32, 64) / 6}, optax.contrib.muon(0.02)
    update = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    own, one_line = jax.jit(step), jax.jit(st.autoscale(policy="fp8")(step))
    assert 1e-5 < abs(train(*[own] * 3, *[one_line] * 6, *[own] * 3) / train(*[own] * 12) - 1) < 0.01


@pytest.mark.parametrize("policy", PRESETS)
def test_a_spec_that_fits_a_parameter_fits_each_leaf_of_its_packed_moments(policy):
    shapes = [(), (12,), (40,), (64, 64), (8, 12), (48, 40), (30, 70), (6, 4, 16), (3, 3, 8, 24), (50257, 768)]
    large = [(4096, 4096), (16, 14336, 4096), (4096, 32, 128)]
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes + large]
    adam = jax.eval_shape(st.optim.dynamic_rescale(optax.adam(1), policy, packed=True).init, params).inner_state[0]
    for param, *moments in zip(params, adam.mu, adam.nu, strict=True):
        assert [moment.shape for moment in moments] == [param.shape] * 2
        counts = np.arange(1, 257 if param.shape in large else 9)[:, None]
        for leaf in jax.tree.leaves(moments):
            assert leaf.ndim == param.ndim and np.dtype(leaf.dtype).itemsize <= 4
            fits = (param.shape % counts == 0) & ((counts <= 8) | (param.shape // counts >= 4))
            assert not np.any(fits & (leaf.shape % counts != 0)), (param.shape, leaf.shape)
        if param.shape in large:
            assert nbytes(moments) / param.size <= sum(moment.format.bits for moment in moments) / 8 + 2 / 32


@pytest.mark.parametrize(
    ("policy", "shape", "axis_type"),
    [
        ("fp8", (64, 64), AxisType.Auto),
        ("fp16", (8, 40), AxisType.Auto),
        ("fp8_compact", (32, 12), AxisType.Explicit),
    ],
)
def test_moments_whose_shards_cut_their_blocks_are_those_of_one_device(policy, shape, axis_type):
    tx = st.optim.dynamic_rescale(optax.adam(0.1), policy, packed=True)
    weights = normal(0, *shape) * 2.0 ** normal(1, shape[0], 1)
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))

    def step(params, state):
        return tx.update(params, state, params)[1]

    want = jax.jit(step)(weights, tx.init(weights))
    assert (
        l2_error(st.asarray(want.inner_state[0].mu), 0.1 * weights)
        < 2.0 ** -want.inner_state[0].mu.format.grid.mantissa_bits
    )
    with jax.set_mesh(mesh):
        params = jax.device_put(weights, P(None, "x"))
        state = tx.init(params)
        shardings = jax.tree.map(lambda x: NamedSharding(mesh, P(None, "x") if x.ndim else P()), state)
        assert [x.sharding for x in jax.tree.leaves(state)] == jax.tree.leaves(shardings)
        got = jax.jit(step, in_shardings=(params.sharding, shardings), out_shardings=shardings)(params, state)
    assert_same_bits(got, want)


def test_packed_moments_are_saved_and_refuse_to_be_read_after_arithmetic():
    tx, weights = st.optim.dynamic_rescale(optax.adam(0.1), "fp8", packed=True), normal(0, 64, 64)
    fresh = tx.init(weights)
    state = jax.jit(tx.update)(weights, fresh)[1]
    assert_same_bits(serialization.from_bytes(fresh, serialization.to_bytes(state)), state)
    assert_same_bits(pickle.loads(pickle.dumps(jax.tree.map(np.asarray, state))), state)
    with pytest.raises(ValueError, match=r"st\.tree"):
        st.asarray(jax.tree.map(lambda x: 0.5 * x, state.inner_state))


def nnx_step(model, optimizer):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(X) - Y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def nnx_objects(tx):
    initializer = nnx.with_partitioning(nnx.initializers.normal(), (None, "x"))
    model = nnx.Linear(32, 64, use_bias=False, kernel_init=initializer, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@pytest.mark.parametrize(("packed", "size"), [(False, 8), (True, 6.0625)])
def test_nnxs_own_optimizer_trains_as_objects_and_as_a_split_state(packed, size):
    def train(step, state):
        for _ in range(6):
            state, loss = step(state)
        return state, float(loss)

    def on_state(state):
        objects = nnx.merge(graphdef, state)
        loss = nnx_step(*objects)
        return nnx.state(objects), loss

    with jax.set_mesh(MESH):
        graphdef, state = nnx.split(nnx_objects(optax.adamw(0.03)))
        want = train(jax.jit(on_state), state)[1]

        objects = nnx_objects(st.optim.dynamic_rescale(optax.adamw(0.03), "fp8", packed))
        graphdef, state = nnx.split(nnx.clone(objects))
        shardings = nnx.get_named_sharding(state, MESH)
        step = jax.jit(st.autoscale(on_state), in_shardings=(shardings,), out_shardings=(shardings, None))
        assert has_fp8_products(step, state)
        state, loss = train(step, state)

        step = nnx.jit(st.autoscale(nnx_step))
        assert train(lambda objects: (objects, step(*objects)), objects)[1] == pytest.approx(loss, rel=1e-3)
    assert loss == pytest.approx(want, rel=0.03)
    assert isinstance(objects[0].kernel.get_value(), jax.Array)
    assert nbytes(objects) / (32 * 64) == pytest.approx(size, abs=0.01)
    assert st.asarray(objects[1].opt_state).inner_state[0].mu["kernel"].shape == (32, 64)


@pytest.mark.parametrize("packed", [False, True])
def test_nnx_variables_may_stay_around_the_parameters(packed):
    params = nnx.state(nnx.Linear(32, 64, rngs=nnx.Rngs(0)))
    tx = st.optim.dynamic_rescale(optax.adam(0.1), "fp8", packed)
    state = nnx.TrainState.create(None, params=params, tx=tx)
    new = jax.jit(st.autoscale(lambda state: state.apply_gradients(state.params)))(state)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    mu = st.tree.map(np.float32, new.opt_state.inner_state[0].mu)
    assert l2_error(mu, jax.tree.map(lambda x: 0.1 * x, params)) < (0.06 if packed else 0.004)


@pytest.mark.parametrize(
    ("optimizer", "packed", "hold", "hold_another"),
    [
        (optax.adam(0.1), False, jnp.asarray, st.as_scaled_array),
        (optax.rmsprop(0.1, initial_scale=3.0), True, jnp.asarray, st.as_scaled_array),
        (optax.adam(0.1), False, st.as_scaled_array, jnp.asarray),
    ],
)
def test_a_step_may_reset_the_optimizers_state_whatever_was_initialized_last(optimizer, packed, hold, hold_another):
    tx, params = st.optim.dynamic_rescale(optimizer, "fp8", packed), hold(X)
    fresh = tx.init(params)
    jax.eval_shape(tx.init, hold_another(X))
    assert_same_bits(jax.jit(st.autoscale(tx.init))(params), fresh)

    def reset(state, params, now):
        return jax.lax.cond(now, lambda: tx.init(2 * params), lambda: state)

    got = jax.jit(st.autoscale(reset))(jax.tree.map(jnp.ones_like, fresh), params, True)
    assert jax.tree.structure(got) == jax.tree.structure(fresh)
    assert_same_bits(st.asarray(got), st.asarray(fresh))


def test_a_moment_is_converted_by_its_values():
    tx = st.optim.dynamic_rescale(optax.rmsprop(0.1, initial_scale=3.0), "fp8", packed=True)
    moment = tx.init(X).inner_state[0].nu
    converted = st.as_scaled_array(moment)
    assert converted.data.dtype == jnp.float16
    np.testing.assert_array_equal(converted, np.full(X.shape, 3.0))


def test_nnxs_own_optimizer_goes_on_with_moments_that_were_unpacked():
    model = nnx.Linear(32, 64, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, st.optim.dynamic_rescale(optax.adam(0.03), "fp8", packed=True), wrt=nnx.Param)
    optimizer.opt_state = nnx.data(st.asarray(optimizer.opt_state))
    step = nnx.jit(nnx_step)
    assert step(model, optimizer) > step(model, optimizer)
    assert optimizer.opt_state.inner_state[0].mu["kernel"].dtype == jnp.bfloat16
