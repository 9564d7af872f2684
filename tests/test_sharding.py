"""On four CPU devices."""

import collections
import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import scaled_training as st
from support import E4M3, MLP, assert_same_bits, classification, equations, normal, scaled, values, worst_error

MESH = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
EXPLICIT_MESH = jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
X = normal(0, 32, 32)
PARAMS, FULL_LOSS = classification(MLP(width=128), X)
HEAD_BIAS = PARAMS["head"].pop("bias")  # Each tensor that is trained adds to the time to compile.


def loss_of(params, x):
    return FULL_LOSS({**params, "head": {**params["head"], "bias": HEAD_BIAS}}, x)


REPLICATED = jax.tree.map(lambda _: P(), PARAMS)
LAYOUTS = {
    "data": (REPLICATED, P("x")),
    "fsdp": (jax.tree.map(lambda _: P("x"), PARAMS), P("x")),
    "tensor": ({"hidden": {"kernel": P(None, "x"), "bias": P("x")}, "head": {"kernel": P("x")}}, P()),
}


def put(tree, specs, mesh=MESH):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def has_spec(x, spec, mesh=MESH):
    return x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim)


def largest_share(state):
    held = collections.Counter()
    for leaf in jax.tree.leaves(state):
        held.update({shard.device: shard.data.nbytes for shard in leaf.addressable_shards})
    return max(held.values()) / sum(leaf.nbytes for leaf in jax.tree.leaves(state))


def train(params, x, policy):
    traces = []

    @jax.jit
    def step(state, x):
        traces.append(None)
        loss, grads = st.value_and_grad(loss_of, policy=policy)(state.params, x)
        return state.apply_gradients(grads=grads), loss

    # The presets for operands in blocks have `fp8`'s moments, which are slow to compile.
    tx = optax.sgd(0.1) if st.Policy.of(policy).operands.block else optax.adam(3e-3)
    states, losses = [st.TrainState.create(apply_fn=None, params=params, tx=tx, policy=policy)], []
    for _ in range(12):
        state, loss = step(states[-1], x)
        states.append(state)
        losses.append(float(loss))
    assert len(traces) == 1
    return states, losses


@functools.cache
def one_device_losses(policy):
    return train(PARAMS, X, policy)[1]


@pytest.mark.parametrize("policy", ["fp16", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_four_devices_follow_one(layout, policy):
    param_specs, batch_spec = LAYOUTS[layout]
    states, losses = train(put(PARAMS, param_specs), put(X, batch_spec), policy)
    assert losses[-1] < 0.7 * losses[0]
    np.testing.assert_allclose(losses, one_device_losses(policy), rtol=0.02)
    for state in (states[0], states[-1]):
        for tree in (state.params, state.opt_state.inner_state[0].nu):
            assert has_spec(tree["hidden"]["kernel"].data, param_specs["hidden"]["kernel"])
        assert largest_share(state) == 1 if layout == "data" else largest_share(state) < 0.3


@pytest.mark.parametrize("policy", ["fp8_minimal", "mxfp8", "nvfp4"])
def test_explicit_mode(policy):
    param_specs, batch_spec = REPLICATED, P("x")
    with jax.set_mesh(EXPLICIT_MESH):
        _, losses = train(put(PARAMS, param_specs, EXPLICIT_MESH), put(X, batch_spec, EXPLICIT_MESH), policy)
    assert losses[-1] < 0.8 * losses[0]
    np.testing.assert_allclose(losses, one_device_losses(policy), rtol=0.02)


def test_explicit_types_pass_through_the_transform_and_the_optimizer():
    def fn(x, w):
        return jax.nn.relu(jnp.einsum("ab,bc->ac", x, w, out_sharding=P(None, "x")))

    with jax.set_mesh(EXPLICIT_MESH):
        x, w = put(X, P(None, "x"), EXPLICIT_MESH), put(normal(1, 32, 64), P("x"), EXPLICIT_MESH)
        y = jax.jit(st.autoscale(fn))(st.as_scaled_array(x), w)
        assert jax.typeof(y.data).sharding.spec == P(None, "x")
        state = st.TrainState.create(apply_fn=None, params=y, tx=optax.adam(1e-3), policy="fp8")
        new = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
        assert list(map(jax.typeof, jax.tree.leaves(new))) == list(map(jax.typeof, jax.tree.leaves(state)))
        assert st.report(fn, policy="fp8")(x, w).flagged_layers == []
    assert worst_error(y, np.maximum(X @ np.asarray(w), 0)) < 2e-3


@pytest.mark.parametrize(("width", "scale_spec"), [(128, P(None, "x")), (64, P()), (40, P())])
def test_block_scales_follow_their_data_where_they_divide(width, scale_spec):
    x = normal(0, 8, width)
    held = st.as_scaled_array(put(x, P(None, "x")), E4M3, block_size=32)
    assert has_spec(held.data, P(None, "x")) and has_spec(held.scale, scale_spec)
    assert_same_bits(held, st.as_scaled_array(x, E4M3, block_size=32))
    assert st.as_scaled_array(put(x, P("x"))).scale.is_fully_replicated


def test_stochastic_rounding_does_not_depend_on_sharding():
    update = jax.jit(lambda params: st.optim.apply_updates(params, X * 1e-4, step=7))
    assert_same_bits(update(st.as_scaled_array(put(X, P(None, "x")))), update(st.as_scaled_array(X)))


def test_constraints_and_a_nested_jits_shardings_are_kept():
    def fn(x):
        inner = jax.jit(lambda x: x @ x, out_shardings=NamedSharding(MESH, P("x")))
        return lax.with_sharding_constraint(x * 2, NamedSharding(MESH, P(None, "x"))), inner(x)

    constrained, nested = got = jax.jit(st.autoscale(fn))(st.as_scaled_array(put(X, P())))
    assert has_spec(constrained.data, P(None, "x")) and has_spec(nested.data, P("x"))
    assert worst_error(got, (X * 2, X @ X)) < 2e-3


def test_linens_partitioning_metadata():
    model = nn.Dense(128, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "x")))

    def create():
        params = model.init(jax.random.key(0), X)["params"]
        return st.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3), policy="fp8")

    shapes = jax.eval_shape(create)
    state = jax.jit(create, out_shardings=st.shardings(shapes, nn.get_sharding(shapes, MESH)))()

    @jax.jit
    @st.autoscale
    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: state.apply_fn({"params": p}, X).sum())(state.params))

    for each in (state, step(state)):
        assert each.params["kernel"].names == (None, "x")
        assert has_spec(each.params["kernel"].value.data, P(None, "x"))
        assert has_spec(each.opt_state.inner_state[0].mu["kernel"].value.scale, P(None, "x"))


def test_nnxs_partitioning_metadata():
    with jax.set_mesh(MESH):
        initializer = nnx.with_partitioning(nnx.initializers.normal(), (None, "x"))
        model = nnx.Linear(32, 128, kernel_init=initializer, rngs=nnx.Rngs(0))
        optimizer = st.nnx.Optimizer(model, optax.adam(1e-3), policy="fp8")
        nnx.jit(lambda model, optimizer: optimizer.update(model, st.grad(lambda m: m(X).sum())(model)))(
            model, optimizer
        )
    assert has_spec(model.kernel.get_value().data, P(None, "x"))
    assert has_spec(optimizer.opt_state.inner_state[0].mu["kernel"].get_value().data, P(None, "x"))


COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "x"),
    "pmean": lambda x: lax.pmean(x, "x"),
    "pmax": lambda x: lax.pmax(x, "x"),
    "all_gather": lambda x: lax.all_gather(x, "x", tiled=True),
    "psum_scatter": lambda x: lax.psum_scatter(x, "x", tiled=True),
    "ppermute": lambda x: lax.ppermute(x, "x", [(i, (i + 1) % 4) for i in range(4)]),
    "all_to_all": lambda x: lax.all_to_all(x, "x", 1, 0, tiled=True),
}


def per_device(fn):
    return jax.shard_map(fn, mesh=MESH, in_specs=P("x"), out_specs=P("x"))


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_agree_on_a_scale_and_send_narrow_data(name):
    def fn(x):
        return COLLECTIVES[name](x @ np.eye(32, dtype=np.float32))

    inside, around = (
        per_device(st.autoscale(fn, "fp16", strict=True)),
        st.autoscale(per_device(fn), "fp16", strict=True),
    )
    for transformed in (inside, around):
        sent = [
            e.invars[0].aval
            for e in equations(jax.make_jaxpr(transformed)(X).jaxpr)
            if {"axes", "axis_name"} & set(e.params)
            and e.primitive.name.startswith(("psum", "pmax", "all_", "reduce_scatter", "ppermute"))
        ]
        assert {aval.dtype for aval in sent if aval.size > 1} == {np.dtype(np.float16)}
    plain, inside, around = map(jax.jit, (per_device(fn), inside, around))
    for magnitudes in ([1, 2.0**20, 2.0**-20, 1], [2.0**20] * 4):  # the second would overflow a careless sum
        x = (1 + np.abs(X) / 100) * np.repeat(np.float32(magnitudes), 8)[:, None]
        assert worst_error(inside(x), plain(x)) < 2e-3
        assert worst_error(around(x), plain(x)) < 2e-3


def test_shards_that_differ_by_2_to_the_20_sum_correctly():
    x = np.zeros((4, 4), np.float32)
    np.fill_diagonal(x, [1.3 * 2.0**20, 1.3, 0.7, 0.7 * 2.0**20])
    total = per_device(lambda x: st.asarray(st.autoscale(COLLECTIVES["psum"])(st.as_scaled_array(x))))
    np.testing.assert_allclose(jax.jit(total)(x), [x.sum(0)] * 4, rtol=2e-3)


@pytest.mark.parametrize("policy", ["fp16", "fp8", "mxfp8", "int8"])
@pytest.mark.parametrize("mapping", ["pmap", "inside shard_map", "around shard_map"])
def test_a_data_parallel_step_written_by_hand(mapping, policy):
    def loss(w, x):
        return jnp.mean(jnp.tanh(x @ w) ** 2)

    def step(state, x):
        grads = jax.grad(lambda w: lax.pmean(loss(w, x), "x"))(state.params)
        return state.apply_gradients(grads=lax.pmean(grads, "x") if mapping == "pmap" else grads)

    w = values(scaled(normal(1, 32, 32) / 8))
    state = st.TrainState.create(apply_fn=None, params=w, tx=optax.sgd(10.0, 0.9), policy=policy)
    over_devices = functools.partial(jax.shard_map, mesh=MESH, in_specs=(P(), P("x")), out_specs=P())
    if mapping == "pmap":
        new = jax.pmap(st.autoscale(step), "x", in_axes=(None, 0), out_axes=None)(state, X.reshape(4, 8, 32))
    elif mapping == "inside shard_map":
        new = jax.jit(over_devices(st.autoscale(step)))(state, X)
    else:
        new = jax.jit(st.autoscale(over_devices(step)))(state, X)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert worst_error(values(new.params) - w, -10 * jax.grad(loss)(w, X)) < (3e-3 if policy == "fp16" else 0.1)


@pytest.mark.parametrize("policy", ["fp16", "fp8_minimal"])
def test_an_nnx_optimizer_that_is_made_in_a_trace_keeps_the_metadata(policy):
    def create():
        initializer = nnx.with_partitioning(nnx.initializers.normal(), (None, "x"))
        model = nnx.Linear(32, 128, kernel_init=initializer, rngs=nnx.Rngs(0))
        return model, st.nnx.Optimizer(model, optax.adam(1e-3), policy=policy)

    def constrained():
        objects = create()
        state = nnx.state(objects)
        nnx.update(objects, lax.with_sharding_constraint(state, nnx.get_partition_spec(state)))
        return objects

    with jax.set_mesh(MESH):
        shardings = nnx.get_named_sharding(nnx.state(nnx.eval_shape(create)), MESH)
        laid_out = jax.jit(lambda: nnx.state(create()), out_shardings=shardings)()
        for model, optimizer in (nnx.jit(create)(), nnx.jit(constrained)()):
            assert_same_bits(nnx.state((model, optimizer)), laid_out)
            nnx.jit(lambda m, o: o.update(m, st.grad(lambda m: m(X).sum())(m)))(model, optimizer)
            adam = optimizer.opt_state.inner_state[0]
            for variable in (model.kernel, adam.mu["kernel"], adam.nu["kernel"]):
                assert variable.out_sharding == (None, "x")
                assert has_spec(variable.get_value().data, P(None, "x"))
    assert isinstance(pickle.loads(pickle.dumps(model.kernel)), nnx.Param)


@pytest.mark.parametrize("width", [256, 40, 12])
def test_four_bit_moments_shard_and_round_as_on_one_device(width):
    def stepped(weights):
        state = st.TrainState.create(apply_fn=None, params=weights, tx=optax.adam(0.1), policy="fp8_minimal")
        return jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)

    weights = normal(0, 8, width)
    sharded, whole = stepped(put(weights, P(None, "x"))), stepped(weights)
    assert_same_bits(jax.tree.leaves(sharded), jax.tree.leaves(whole))
    assert width < 256 or largest_share(sharded) < 0.26


@pytest.mark.parametrize("transform", [lambda step: step, st.autoscale])
def test_one_tree_of_shardings_serves_jit_and_a_constraint(transform):
    state = jax.eval_shape(lambda: st.TrainState.create(apply_fn=None, params=X, tx=optax.sgd(1, 0.9), policy="fp8"))
    plain = jax.tree.map(
        lambda x: NamedSharding(MESH, P(None, "x") if x.ndim else P()), jax.eval_shape(st.asarray, state)
    )
    shardings = st.shardings(state, plain)

    def step(state):
        return lax.with_sharding_constraint(state.apply_gradients(grads=X), shardings)

    lowered = jax.jit(transform(step), in_shardings=(shardings,), out_shardings=shardings).lower(state)
    assert lowered.as_text().count("sdy.sharding_constraint") >= 2
