"""Train states that a release saved still restore. Never rewrite the archive: add one for each new format.

states_1.zip holds a state of each preset after five steps on `GRADS`, by `flax.serialization` and by Orbax, and the
values that the release read from it. It also has a pickled policy and `ScaledArray`.
"""

import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import scaled_training as st
from support import assert_same_bits, l2_error, normal

PARAMS = {"kernel": normal(0, 4, 40), "bias": normal(1, 40)}
GRADS = {name: normal(2, *x.shape) * 10 ** np.linspace(-5, 0, 40, dtype=np.float32) for name, x in PARAMS.items()}
NAMES = ["fp32-adam", "bf16-adam", "fp16-adam", "fp8-adam", "mxfp8-adam", "fp16-adamax", "fp8-adamax", "fp8-adabelief"]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("states")
    shutil.unpack_archive(Path(__file__).with_name("states_1.zip"), folder)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_it_has_its_values_and_goes_on_as_optax_would(archive, name):
    policy, optimizer = name.split("-")
    tx = getattr(optax, optimizer)(1e-2)
    fresh = st.TrainState.create(apply_fn=None, params=PARAMS, tx=tx, policy=policy)
    state = serialization.from_bytes(fresh, (archive / f"{name}.msgpack").read_bytes())
    with ocp.StandardCheckpointer() as checkpointer, np.load(archive / f"{name}.npz") as saved:
        with pytest.raises(ValueError, match="guard"):
            checkpointer.restore(archive / name, fresh)
        plain = st.asarray(state)
        assert_same_bits(jax.tree.leaves(plain), list(saved.values()))

    new = jax.jit(lambda state: state.apply_gradients(grads=GRADS))(state)
    want, _ = tx.update(GRADS, plain.opt_state.inner_state, plain.params)
    assert jax.tree.structure(new) == jax.tree.structure(fresh)
    assert l2_error(st.tree.map(np.subtract, new.params, state.params), want) < (0.5 if policy == "bf16" else 0.06)


def test_pickles_load(archive):
    policy, array = pickle.loads((archive / "objects.pickle").read_bytes())
    assert policy == st.Policy.of("fp8").override({"head": "fp16"})
    assert_same_bits(array, st.as_scaled_array(PARAMS["kernel"], "e4m3", block_size=32))


def test_moments_that_are_put_together_by_hand_give_the_same_update():
    tx, grads = st.optim.dynamic_rescale(optax.adam(1.0)), np.float32([1, 1e-5, 3e-5])
    _, state = jax.jit(tx.update)(grads, tx.init(grads))
    adam = state.inner_state[0]
    rebuilt = state._replace(
        inner_state=(adam._replace(nu=st.ScaledArray(adam.nu.data, adam.nu.scale)), optax.EmptyState())
    )
    assert_same_bits(jax.jit(tx.update)(grads, rebuilt)[0], jax.jit(tx.update)(grads, state)[0])
