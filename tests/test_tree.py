import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import scaled_training as st
from support import E4M3, assert_same_bits, normal, scaled, values

PLAIN = {"kernel": 1e-6 * normal(0, 4, 40), "bias": 1e-6 * normal(1, 40)}


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit, st.autoscale])
def test_they_work_on_true_values(transform):
    def fn(tree, other):
        return st.tree.map(lambda a, b: 3 * a - b, tree, other), st.tree.leaves(tree), st.tree.norm(tree)

    true = values(scaled(PLAIN))
    mapped, leaves, norm = values(transform(fn)(scaled(PLAIN), PLAIN))
    for name, leaf in zip(sorted(PLAIN), leaves, strict=True):
        np.testing.assert_allclose(mapped[name], 3 * true[name] - PLAIN[name], rtol=2e-3)
        np.testing.assert_array_equal(leaf, true[name])
    assert norm == pytest.approx(np.linalg.norm(np.concatenate([x.ravel() for x in true.values()])), rel=1e-5)


def test_block_scales_are_no_leaves():
    tree = st.as_scaled_array({"moment": np.full((2, 64), 2.0**-20, np.float32)}, E4M3, block_size=32)
    assert [leaf.shape for leaf in st.tree.leaves(tree)] == [(2, 64)]
    assert st.tree.norm(tree, ord=1) == 2.0**-13


OLD, NEW = ({"w": normal(seed, 8, 32) * size} for seed, size in ((0, 100), (1, 1)))


ARITHMETIC = {
    "halve": lambda old, new: jax.tree.map(lambda x: x * 0.5, old),
    "double": lambda old, new: jax.tree.map(lambda x: x + x, old),
    "average": lambda old, new: jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, old, new),
    "cast": lambda old, new: jax.tree.map(lambda x: jnp.astype(x, jnp.float32), old),
    "norm": lambda old, new: [jnp.sum(jnp.square(x)) for x in jax.tree.leaves(old)],
    "mean": lambda old, new: [jnp.mean(x) for x in jax.tree.leaves(old)],
    "optax": lambda old, new: optax.incremental_update(new, old, 0.1),
}
FORMATS = [st.Format("float16"), st.Format("e4m3", 32), st.Format("int8", 32), st.Policy.of("nvfp4").operands]


@pytest.mark.parametrize("name", ARITHMETIC)
def test_leafwise_arithmetic_is_refused_with_the_way_out(name):
    for format in FORMATS:
        old, new = st.as_scaled_array((OLD, NEW), format)
        with pytest.raises((TypeError, ValueError), match=r"use st\.tree"):
            jax.jit(ARITHMETIC[name])(old, new)
    with pytest.raises((TypeError, ValueError), match=r"use st\.tree"):
        ARITHMETIC[name](*scaled((OLD, NEW)))


@pytest.mark.parametrize("format", FORMATS[:2], ids=str)
def test_it_is_stacked_saved_and_brought_to_the_host(format, tmp_path):
    old, new = st.as_scaled_array((OLD, NEW), format)
    stack = jax.tree.map(lambda *x: jnp.stack(x), old, new)
    assert_same_bits(jax.tree.map(lambda x: x[1], stack), new)
    assert_same_bits(jax.lax.map(lambda x: x, stack), stack)
    np.testing.assert_array_equal(jax.vmap(st.asarray)(stack)["w"][1], new["w"])
    assert_same_bits(pickle.loads(pickle.dumps(jax.device_get(old))), old)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", old)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "saved", new), old)


@pytest.mark.parametrize("compiled", [lambda f: f, jax.jit])
def test_moving_and_choosing_leaves_still_works(compiled):
    old, new = st.as_scaled_array((OLD, NEW))
    assert_same_bits(compiled(lambda a, b: jax.tree.map(lambda *x: jnp.where(False, *x), a, b))(old, new), new)
    assert not np.any(compiled(lambda a: jax.tree.map(jnp.zeros_like, a))(old)["w"])
    by_hand = st.ScaledArray(jnp.float16([1, 2]), jnp.float32(3))
    np.testing.assert_array_equal(compiled(lambda a: jax.tree.map(jnp.copy, a))(by_hand), [3, 6])


def test_maps_that_move_or_donate_leaves_still_work():
    first, second = jax.devices()[:2]
    tree = jax.device_put(st.as_scaled_array(OLD), first)
    with jax.transfer_guard_device_to_host("disallow"):
        moved = jax.tree.map(lambda x: jax.device_put(x, second), tree)
    assert_same_bits(jax.tree.map(jax.jit(jnp.copy, donate_argnums=0), moved), tree)
