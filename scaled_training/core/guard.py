"""The leaf that holds a `ScaledArray`'s scale, out of the reach of leafwise arithmetic.

`jax.tree.map(lambda x: x / 2, tree)` would halve both the data and a float32 scale. So the scale's bits travel in a
leaf with a PRNG key's type. JAX moves, selects, stacks, shards and saves keys, but does no arithmetic on them. Its
errors name the type, and the type's name says what to do.

A key has two words, and the scale's bits are their exclusive or with those of 1. So a guard that has been filled with
any number, as by `jnp.zeros_like` or `jnp.full_like`, stands for a scale of 1.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

from .tracing.markers import refuse_derivative

# The last axes of a guard that must be picked whenever a matrix is.
MATRIX = (1, 1)
_ONE = np.float32(1).view(np.uint32)


def _refuse(*_: Any) -> NoReturn:
    raise TypeError("This leaf guards a ScaledArray, and is no random key.")


_IMPLEMENTATION = define_prng_impl(
    key_shape=(2,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="threefry2x32",  # Orbax saves this name, and can restore only one that JAX knows.
    tag="ScaledArray: use st.tree, st.asarray or st.grad",
)
DTYPE = jax.random.key_dtype(_IMPLEMENTATION)


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def guard_of(scale: Any, axes: tuple[int, ...] = ()) -> Any:
    """The guard for a per-tensor scale. It has the scale's shape, which `vmap` and `scan` may stack, and these axes."""
    if isinstance(scale, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((*scale.shape, *axes), DTYPE, sharding=scale.sharding)
    return _encode(scale, axes)


def guard_beside(block_scales: Any, axes: tuple[int, ...] = ()) -> Any:
    """The guard of an array that has only block scales, on their devices."""
    if not isinstance(block_scales, jax.ShapeDtypeStruct):
        return _blank(block_scales, axes)
    return jax.ShapeDtypeStruct(axes, DTYPE, sharding=replicated(block_scales.sharding))


def replicated(placement: Any) -> Any:
    """A scalar's sharding on the same mesh. An axis or the like stays as it is."""
    if isinstance(placement, jax.NamedSharding):
        return placement.update(spec=jax.P())
    return jax.P() if isinstance(placement, jax.P) else placement


def scale_in(guard: Any, axes: tuple[int, ...] = ()) -> Any:
    """The scale that a guard holds, without these axes if it has them. A sharding or the like stays as it is."""
    if not holds_bits(guard):
        return guard
    shape = guard.shape[:-1] if guard.dtype == np.uint32 else guard.shape
    shape = shape[: -len(axes)] if axes and shape[-len(axes) :] == axes else shape
    if not isinstance(guard, jax.ShapeDtypeStruct):
        return _decode(guard, shape)
    sharding = guard.sharding
    if isinstance(sharding, jax.NamedSharding):
        sharding = sharding.update(spec=jax.P(*sharding.spec[: len(shape)]))
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)


def holds_bits(leaf: Any) -> bool:
    """Whether it is a guard, or the two words that `jax.random.key_data` and a checkpoint make of one."""
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return False
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) or (leaf.dtype, leaf.shape[-1:]) == (np.uint32, (2,))


def adopted(leaf: Any) -> Any:
    """The leaf. If it is a guard that a checkpoint brought back as an ordinary key, it gets its own type again."""
    if is_key(leaf) and leaf.dtype != DTYPE:
        return jax.random.wrap_key_data(jax.random.key_data(leaf), impl=_IMPLEMENTATION)
    return leaf


@jax.jit(static_argnames="axes", inline=True)
def _encode(scale: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    def words(scale: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(scale.astype(jnp.float32), jnp.uint32).reshape(*scale.shape, *axes, 1)
        return (bits ^ _ONE) * np.array([1, 0], np.uint32).reshape((1,) * (bits.ndim - 1) + (2,))

    return jax.random.wrap_key_data(_on_device(words, refuse_derivative(scale)), impl=_IMPLEMENTATION)


@jax.jit(static_argnames="shape", inline=True)
def _decode(guard: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    def scale(guard: jax.Array) -> jax.Array:
        words = jax.random.key_data(guard) if is_key(guard) else guard
        return lax.bitcast_convert_type(words[..., 0] ^ words[..., 1] ^ _ONE, jnp.float32).reshape(shape)

    return _on_device(scale, guard)


@jax.jit(static_argnames="axes", keep_unused=True, inline=True)
def _blank(_: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jax.random.wrap_key_data(jnp.zeros((*axes, 2), jnp.uint32), impl=_IMPLEMENTATION)


def _on_device(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(x)`, in the same kind of memory as x. Nothing can be computed in a host's, where x may be offloaded."""
    space = jax.typeof(x).memory_space
    if space == jax.memory.Space.Device:
        return function(x)
    return jax.device_put(function(jax.device_put(x, jax.memory.Space.Device)), space)
