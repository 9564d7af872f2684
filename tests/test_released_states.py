"""Train states that a release saved still restore. Never rewrite the archive: add one for each new format.

Each archive has states after five steps on `GRADS`, and in an .npz the values that the release read from them.
states_1.zip has a train state of each preset of the first release, by `flax.serialization` and by Orbax, and a pickled
policy and `ScaledArray`. states_2.zip has a folder for each of the first two releases, with train states, the states of
`dynamic_rescale` for plain parameters, and an NNX model with its optimizer, also pickled. states_3.zip has the same
from the third release for `WIDER`, and frozen parameters, other optimizers, Flax's `nnx.Optimizer` and bare arrays.
"""

import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import scaled_training as st
from support import assert_same_bits, l2_error, normal

PARAMS = {"kernel": normal(0, 4, 40), "bias": normal(1, 40)}
GRADS = {name: normal(2, *x.shape) * 10 ** np.linspace(-5, 0, 40, dtype=np.float32) for name, x in PARAMS.items()}
WIDER = {"kernel": 0.02 * normal(0, 32, 40), "bias": normal(1, 40), "stack": {"scale": normal(2, 2, 40)}}
NAMES = ["fp32-adam", "bf16-adam", "fp16-adam", "fp8-adam", "mxfp8-adam", "fp16-adamax", "fp8-adamax", "fp8-adabelief"]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("states")
    for path in Path(__file__).parent.glob("states_*.zip"):
        shutil.unpack_archive(path, folder)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_it_has_its_values_and_goes_on_as_optax_would(archive, name):
    policy, optimizer = name.split("-")
    tx = getattr(optax, optimizer)(1e-2)
    fresh = st.TrainState.create(apply_fn=None, params=PARAMS, tx=tx, policy=policy)
    state = serialization.from_bytes(fresh, (archive / f"{name}.msgpack").read_bytes())
    assert_same_bits(st.asarray(st.restore(archive / name, fresh)), st.asarray(state))
    with np.load(archive / f"{name}.npz") as saved:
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


def created(kind, policy, params, packed=True):
    """What the sample was, before its steps."""
    optimizers = {"trace": optax.trace(np.float32(1)), "muon": optax.contrib.muon(1e-2)}
    tx = st.optim.dynamic_rescale(optimizers.get(kind, optax.adam(1e-2)), policy, packed)
    if kind == "optax":
        return tx.init(params)
    if kind == "nnx":
        model = nnx.Linear(*params["kernel"].shape, rngs=nnx.Rngs(0))
        return nnx.state((model, st.nnx.Optimizer(model, tx)))
    if kind == "arrays":
        formats = "float16", "e4m3", st.Format("int4", (2, 24)), st.Policy.of("nvfp4").operands
        return [st.as_scaled_array(params["kernel"][:4], format) for format in formats]
    frozen = ["kernel", "bias"] if kind == "frozen" else []
    return st.TrainState.create(apply_fn=None, params=params, tx=tx, frozen=frozen)


SAMPLES = [
    *(f"1/{name}" for name in ("state-fp8", "optax-fp16", "optax-fp8", "nnx-fp8")),
    *(f"2/state-{policy}" for policy in ("fp16", "fp8", "fp8_minimal")),
    *(f"2/optax-{policy}" for policy in ("bf16", "fp16", "fp8", "fp8_compact")),
    "2/nnx-fp8",
    *(f"3/state-{policy}" for policy in ("bf16", "fp16", "fp8", "fp8_minimal")),
    *(f"3/optax-{policy}" for policy in ("fp32", "bf16", "fp16", "fp8", "fp8_compact")),
    *(f"3/{kind}-fp8" for kind in ("frozen", "trace", "muon", "nnx")),
    "3/arrays-fp16",
]


@pytest.mark.parametrize("name", SAMPLES)
def test_each_form_opens_whole(archive, name):
    kind, policy = name[2:].split("-")
    params = WIDER if name.startswith("3") else PARAMS
    target = jax.eval_shape(lambda: created(kind, policy, params))
    opened = [st.restore(archive / name, target)]
    if kind != "nnx":
        opened.append(serialization.from_bytes(target, (archive / f"{name}.msgpack").read_bytes()))
    assert all(jax.tree.structure(each) == jax.tree.structure(target) for each in opened)
    pickled = pickle.loads((archive / f"{name}.pickle").read_bytes())
    plain = st.restore(archive / name, jax.eval_shape(st.asarray, target))
    with np.load(archive / f"{name}.npz") as saved:
        for each in (*opened, plain):
            assert_same_bits(st.tree.leaves(each), list(saved.values()))
        has_step = isinstance(target, st.TrainState)  # which the pickle lacks
        assert_same_bits(st.tree.leaves(pickled), list(saved.values())[has_step:])
    if name == "2/optax-fp8":
        tx = st.optim.dynamic_rescale(optax.adam(1e-2), policy, packed=True)
        got, want = (jax.jit(tx.update)(GRADS, each)[0] for each in (opened[0], pickled))
        assert_same_bits(got, want)


@pytest.mark.parametrize("policy", ["bf16", "fp16", "fp8", "fp8_compact"])
def test_orbax_alone_opens_the_third_releases_moments_as_packed_ones(archive, policy):
    with ocp.StandardCheckpointer() as checkpointer, np.load(archive / f"3/optax-{policy}.npz") as saved:
        state = checkpointer.restore(archive / f"3/optax-{policy}", created("optax", policy, WIDER))
        assert_same_bits(st.tree.leaves(state), list(saved.values()))


def assert_rounded_to_bfloat16(state, path):
    with np.load(path) as saved:
        assert_same_bits(jax.tree.leaves(state), [x.astype(jnp.bfloat16) if x.ndim else x for x in saved.values()])


@pytest.mark.parametrize("name", ["1/optax-fp16", "2/optax-fp8", "2/optax-fp8_compact", "3/optax-fp16", "3/optax-fp8"])
def test_packed_moments_open_as_plain_ones(archive, name):
    params, tx = WIDER if name.startswith("3") else PARAMS, st.optim.dynamic_rescale(optax.adam(1e-2), "fp8")
    target = jax.eval_shape(tx.init, params)
    assert_rounded_to_bfloat16(st.restore(archive / name, target), archive / f"{name}.npz")
    unconverted = serialization.from_bytes(target, (archive / f"{name}.msgpack").read_bytes())
    with pytest.raises(ValueError, match=r"packed=True\), or with st\.restore"):
        jax.eval_shape(tx.update, params, unconverted)


@pytest.mark.parametrize("packed", [False, True])
def test_the_state_of_flaxs_nnx_optimizer_opens(archive, packed):
    model = nnx.Linear(32, 40, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, st.optim.dynamic_rescale(optax.adam(1e-2), "fp8", packed), wrt=nnx.Param)
    nnx.update((model, optimizer), st.restore(archive / "3/flax-fp8", nnx.state((model, optimizer))))
    with np.load(archive / "3/flax-fp8.npz") as saved:  # bfloat16 holds 8-bit values exactly
        jax.tree.map(np.testing.assert_array_equal, st.tree.leaves(optimizer.opt_state), list(saved.values()))


@pytest.mark.parametrize("name", ["state-fp16", "state-fp8_minimal", "optax-fp8"])
def test_moments_that_must_now_be_wide_keep_their_values(archive, name):
    kind, policy = name.split("-")
    tx = st.optim.dynamic_rescale(optax.adam(1e-2)._replace(update=None), policy, packed=True)  # It can't be traced.
    create = tx.init if kind == "optax" else lambda params: st.TrainState.create(apply_fn=None, params=params, tx=tx)
    state = serialization.from_bytes(jax.eval_shape(create, PARAMS), (archive / f"2/{name}.msgpack").read_bytes())
    assert getattr(state, "opt_state", state).inner_state[0].nu["kernel"].data.dtype == np.float32
    with np.load(archive / f"2/{name}.npz") as saved:
        assert_same_bits(st.tree.leaves(state), list(saved.values()))


@pytest.mark.parametrize("smallest", [0.25, 1e-7])
def test_a_parameter_that_filled_float16s_range_loses_no_bit_and_then_holds_its_values(smallest):
    old = st.as_scaled_array(np.float32([[1, smallest], [0.5, 0.3]]))
    state = st.TrainState.create(apply_fn=None, params=np.zeros((2, 2), np.float32), tx=optax.sgd(0.1), policy="fp16")
    opened = serialization.from_bytes(state.params, serialization.to_bytes(old))
    np.testing.assert_array_equal(opened, old)
    assert (opened.scale == 1) == (smallest == 0.25)
    stepped = state.replace(params=opened).apply_gradients(grads=np.ones((2, 2), np.float32)).params
    np.testing.assert_allclose(stepped.data, np.asarray(old) - 0.1, rtol=1e-3)
