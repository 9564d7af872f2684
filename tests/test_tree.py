import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scaled_training as st
from support import E4M3, assert_same_bits, l2_error, normal, scaled, values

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


@pytest.mark.parametrize("compiled", [lambda f: f, jax.jit])
@pytest.mark.parametrize("format", [st.Format("float16"), st.Format("e4m3", 32)], ids=str)
def test_optaxs_arithmetic_on_trees_sees_true_values(compiled, format):
    old, new = st.as_scaled_array((OLD, NEW), format)
    for fn in (optax.tree.norm, optax.tree.sum, optax.tree.max, lambda x: optax.tree.vdot(x, x)):
        np.testing.assert_allclose(compiled(fn)(old), fn(st.asarray(old)), rtol=1e-5)
    for fn in (optax.tree.sub, optax.apply_updates):
        got = compiled(fn)(new, old)
        assert got["w"].format == format
        assert l2_error(got, fn(*st.asarray((new, old)))) < 2.0**-format.grid.mantissa_bits
    average = old
    for _ in range(3):
        average = compiled(optax.incremental_update)(new, average, 1e-4)
    assert l2_error(average, st.tree.map(lambda a, b: a + (b - a) * (1 - 1e-4) ** 3, new, old)) < 1e-6
    assert optax.tree.sum(jax.tree.map(lambda x: jnp.isnan(x).sum(), old)) == 0
    with pytest.raises(ValueError, match="ScaledArray"):
        optax.incremental_update(new, OLD, 0.3)


def test_ones_own_leafwise_arithmetic_raises_or_is_nan():
    def average(old, new):
        return jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new, old, new)

    old, new = st.as_scaled_array((OLD, NEW))
    with pytest.raises(ValueError, match=r"Use st\.tree\.map"):
        st.asarray(average(old, new))
    assert np.isnan(st.asarray(jax.jit(average)(old, new))["w"]).all()
    assert np.isnan(jax.jit(lambda tree: jax.tree.map(jnp.negative, tree))(old)["w"]).all()


@pytest.mark.parametrize("compiled", [lambda f: f, jax.jit])
def test_moving_and_choosing_leaves_still_works(compiled):
    old, new = st.as_scaled_array((OLD, NEW))
    assert_same_bits(compiled(lambda a, b: jax.tree.map(lambda *x: jnp.where(False, *x), a, b))(old, new), new)
    assert not np.any(compiled(lambda a: jax.tree.map(jnp.zeros_like, a))(old)["w"])
    by_hand = st.ScaledArray(jnp.float16([1, 2]), jnp.float32(3))
    np.testing.assert_array_equal(compiled(lambda a: jax.tree.map(jnp.copy, a))(by_hand), [3, 6])


def test_maps_that_move_donate_or_exchange_leaves_still_work():
    first, second = jax.devices()[:2]
    tree = jax.device_put(st.as_scaled_array(OLD), first)
    with jax.transfer_guard_device_to_host("disallow"):
        moved = jax.tree.map(lambda x: jax.device_put(x, second), tree)
    assert_same_bits(jax.tree.map(jax.jit(jnp.copy, donate_argnums=0), moved), tree)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
    def largest(x):
        return jax.tree.map(lambda x: jax.lax.pmax(x, "x"), st.as_scaled_array(x))

    np.testing.assert_array_equal(jax.jit(largest)(np.float32([1, 1])), [1])
