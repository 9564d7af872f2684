"""`st.restore`, on checkpoints of this release. test_released_states.py has those of earlier ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import scaled_training as st
from support import assert_same_bits, l2_error, normal

PARAMS = {"value": {"weights": normal(0, 64, 40), "scale": normal(1, 40)}}
TX = optax.adam(0.1)
COLUMNS = NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Auto,)), P(None, "x"))


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def ours(policy, params=PARAMS):
    return st.TrainState.create(apply_fn=None, params=params, tx=TX, policy=policy)


def stock(policy=None):
    return TrainState.create(
        apply_fn=None, params=PARAMS, tx=st.optim.dynamic_rescale(TX, policy, True) if policy else TX
    )


def stepped(state):
    return jax.jit(lambda state: state.apply_gradients(grads=PARAMS))(state)


def tensors(state):
    return st.asarray((state.params, getattr(state.opt_state, "inner_state", state.opt_state)))


@pytest.fixture(scope="module")
def float32(tmp_path_factory):
    state = stepped(stock())
    return save(tmp_path_factory.mktemp("float32") / "state", state), state


@pytest.mark.parametrize("create", [ours, stock])
def test_a_float32_run_goes_on_narrow(float32, create):
    (path, saved), target = float32, jax.eval_shape(lambda: create("fp8"))
    state = st.restore(path, target)
    assert jax.tree.structure(state) == jax.tree.structure(target)
    assert (state.step, state.opt_state.inner_state[0].count, state.opt_state.skipped_steps) == (1, 1, 0)
    got, want = state.opt_state.inner_state[0], saved.opt_state[0]
    assert l2_error(state.params, saved.params) < 3e-4
    assert 0.01 < l2_error(got.mu, want.mu) < 0.03 < l2_error(got.nu, want.nu) < 0.06


def test_parameters_take_the_targets_shardings_and_stay_frozen(float32):
    params = {"value": {"weights": jax.device_put(np.zeros((64, 40), np.float32), COLUMNS)}}
    policy = dataclasses.replace(st.Policy.of("fp8"), frozen=st.Format("int8", 32))
    target = st.TrainState.create(apply_fn=None, params=params, tx=TX, policy=policy, frozen="*").params
    restored = st.restore(float32[0], {"params": target})["params"]
    assert [x.sharding for x in jax.tree.leaves(restored)] == [x.sharding for x in jax.tree.leaves(target)]
    want = st.as_scaled_array(float32[1].params["value"]["weights"], policy.frozen)
    assert_same_bits(restored["value"]["weights"].parts(), want.parts())


def test_an_abstract_target_is_placed_on_the_current_mesh(float32):
    def create():
        return st.as_scaled_array({"value": {"weights": jnp.zeros((64, 40), out_sharding=P("x"))}})

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        weights = st.restore(float32[0], {"params": jax.eval_shape(create)})["params"]["value"]["weights"]
    assert weights.data.addressable_data(0).shape == (16, 40)
    assert l2_error(weights, float32[1].params["value"]["weights"]) < 3e-4


@pytest.mark.parametrize("frozen", [st.Format("e4m3"), st.Policy.of("nvfp4").operands])
def test_scales_come_back_out_of_their_guards(frozen, tmp_path):
    params = {"frozen": normal(0, 4, 32), "tiny": 1e-9 * normal(1, 4, 32)}
    policy = dataclasses.replace(st.Policy.of("fp8"), frozen=frozen)
    stored = st.TrainState.create(apply_fn=None, params=params, tx=TX, policy=policy, frozen="frozen").params
    path = save(tmp_path / "saved", stored)
    assert_same_bits(st.restore(path, jax.eval_shape(lambda: stored)), stored)
    assert_same_bits(st.restore(path, params), st.asarray(stored))


ODD = st.Policy(params=st.Format("int4", (2, 24)), first_moment="bfloat16", second_moment=st.Format("e4m3", 24))


@pytest.mark.parametrize(("create", "policy"), [(ours, ODD), (stock, ODD), (stock, "fp8_compact")])
def test_any_policys_checkpoint_is_read_without_being_told_the_policy(create, policy, tmp_path):
    state = stepped(create(policy))
    path = save(tmp_path / "state", state)
    assert_same_bits(st.restore(path, state), state)
    assert_same_bits(tensors(st.restore(path, jax.eval_shape(stock))), tensors(state))
    with pytest.raises(ValueError, match="scale_"), ocp.StandardCheckpointer() as checkpointer:
        checkpointer.restore(path, jax.eval_shape(lambda: create("fp8")))


def test_an_nnx_model_from_a_managers_step(tmp_path, monkeypatch):
    def model(seed):
        return nnx.Sequential(nnx.Linear(4, 8, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))

    saved, target = model(0), model(1)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(7, args=ocp.args.StandardSave(nnx.state(saved)))
    st.nnx.Optimizer(target, optax.sgd(0.1), policy="fp16")
    monkeypatch.chdir(tmp_path)
    nnx.update(target, st.restore("7", nnx.state(target)))
    assert target.layers[0].kernel.get_value().data.dtype == jnp.float16
    assert l2_error(nnx.state(target, nnx.Param), nnx.state(saved, nnx.Param)) < 3e-4
    assert_same_bits(nnx.state(target, nnx.RngState), nnx.state(saved, nnx.RngState))
    with pytest.raises(ValueError, match=r"it holds 7\. Name the step"):
        st.restore(tmp_path, nnx.state(target))


def test_what_does_not_fit_is_named(float32, tmp_path):
    with pytest.raises(ValueError, match=r"lacks value/scale, value/weights\. It has .*nested as the saved tree"):
        st.restore(float32[0], PARAMS)
    with pytest.raises(ValueError, match=r"params/value/scale has the shape \(4,\).*\(40,\)"):
        st.restore(float32[0], {"params": {"value": {"scale": np.ones(4)}}})
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        st.restore(tmp_path / "absent", PARAMS)


@pytest.mark.parametrize("hold", [jnp.asarray, lambda x: st.as_scaled_array(x, block_size=32)])
def test_a_tensor_may_have_the_name_of_a_boxs_field(hold, tmp_path):
    tree = {"value": hold(normal(0, 40)), "scale": normal(1, 40)}
    assert_same_bits(st.restore(save(tmp_path / "saved", tree), jax.tree.map(jnp.zeros_like, tree)), tree)


def test_a_cast_may_round_but_not_truncate_wrap_or_overflow(tmp_path):
    saved = {
        "float": np.float32([0.5, 1e5]),
        "scaled": st.as_scaled_array(jnp.ones(2)),
        "int": np.int32([1, 300]),
        "rate": 0.5,
    }
    path = save(tmp_path / "saved", saved)
    for name, dtype in [
        ("float", np.int32),
        ("scaled", np.int32),
        ("int", bool),
        ("int", np.uint8),
        ("float", np.float16),
    ]:
        for target in (np.zeros(2, dtype), jax.ShapeDtypeStruct((2,), dtype)):
            with pytest.raises(ValueError, match=rf"{name} is \w+ in the checkpoint, and the target's {target.dtype}"):
                st.restore(path, {name: target})
    with pytest.raises(ValueError, match="can't hold its values"):
        st.restore(path, {"rate": 0})
    got = st.restore(path, {"float": jnp.zeros(2, jnp.bfloat16), "int": jnp.zeros(2, np.int16)})
    assert_same_bits(got, {"float": saved["float"].astype(jnp.bfloat16), "int": np.int16([1, 300])})
