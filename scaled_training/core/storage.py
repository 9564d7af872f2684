"""Converts trees to and from `ScaledArray`s, and stores new values in old ones' formats."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import markers, scaling, scheduling
from .formats import Format
from .mesh import vary_like
from .scaled_array import ScaledArray, is_scaled, widened
from .sharding import leaf_sharding, mesh_sharding


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_float(x: Any) -> bool:
    return is_scaled(x) or (is_array(x) and jnp.issubdtype(x.dtype, jnp.floating))


def to_scaled(x: jax.Array, format: Format, seed: jax.Array | None = None, stay_positive: bool = False) -> ScaledArray:
    """float32 x in `format`, with a measured scale."""
    if x.ndim == 0:
        format = Format(format.dtype)
    data, scale = scaling.narrow(x, format, seed=seed, stay_positive=stay_positive)
    return ScaledArray(data, scale, format.block_size)


def zeros_like(x: jax.Array, format: Format) -> ScaledArray:
    """What `to_scaled` gives for zeros of this shape, without measuring them."""
    like = jax.eval_shape(lambda x: to_scaled(x, format), x)
    scale = scaling.scale_for(jnp.zeros_like(like.scale, jnp.float32), format)
    scale = scale if like.block_size is None else scaling.pack_block_scale(scale)
    return ScaledArray(jnp.zeros_like(x, format.dtype), scale, like.block_size)


def convert(x: Any, format: Format) -> Any:
    """One float leaf in `format`, rounded to nearest and sharded as it was."""
    sharding = mesh_sharding(x)
    x = jnp.asarray(widened(x), jnp.float32)
    if markers.inside_autoscale():
        return _mark_conversion(x, format)
    scaled = to_scaled(markers.refuse_derivative(x), format)
    if sharding is None or isinstance(scaled.data, jax.core.Tracer):
        return scaled
    return jax.device_put(scaled, leaf_sharding(scaled, sharding))


def _mark_conversion(x: jax.Array, format: Format) -> jax.Array:
    @jax.custom_jvp
    def rounded(x: jax.Array) -> jax.Array:
        return markers.store_p.bind(x, x, np.uint32(0), False, format=format, stay_positive=False)

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))
    return rounded(x)


def store(new: jax.Array, old: Any, seed: Any, keep_old: Any = False, stay_positive: bool = False) -> Any:
    """`new`, held as `old` is and rounded stochastically; or, if `keep_old`, `old` bit for bit."""
    if is_scaled(old):
        stored = to_scaled(new.astype(jnp.float32), old.format, seed, stay_positive)
        return stored if keep_old is False else jax.tree.map(lambda a, b: _select(keep_old, a, b), old, stored)
    old = jnp.asarray(old)
    new = jnp.asarray(new, old.dtype)
    if markers.inside_autoscale() and old.dtype == jnp.float32:
        return markers.store_p.bind(new, old, seed, keep_old, format=None, stay_positive=stay_positive)
    return new if keep_old is False else jnp.where(keep_old, old, new)


def after_storing(x: jax.Array, stored: Any) -> jax.Array:
    """x, with a hint to compute it only when a result of `store` has been measured."""
    if is_scaled(stored):
        is_measured = stored.scale.ndim == 0 and stored.format.ceiling is not None
        return scheduling.pinned(scheduling.after(x, stored.scale)) if is_measured else x
    return scheduling.after(x, stored) if markers.inside_autoscale() and is_float(stored) else x


def in_turn(seed: jax.Array, stored: Any) -> jax.Array:
    """The seed, with a hint to store with it only after an earlier result of `store`, if there is one."""
    return seed if stored is None else scheduling.behind(seed, stored.data if is_scaled(stored) else stored)


def _select(keep_old: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    if new.dtype.itemsize > 1:
        return jnp.where(keep_old, old, new)
    # XLA's CPU backend would convert 8-bit floats to a wider type and back, only to choose between them.
    old_bytes, new_bytes = (jax.lax.bitcast_convert_type(vary_like(x, new), jnp.uint8) for x in (old, new))
    return jax.lax.bitcast_convert_type(jnp.where(keep_old, old_bytes, new_bytes), new.dtype)


def as_scaled_array(tree: Any, dtype: Any = jnp.float16, *, block_size: int | None = None) -> Any:
    """Turns each float leaf into a `ScaledArray`, rounding to nearest. Other leaves pass through.

        >>> st.as_scaled_array(jnp.array([1e-20, 3e-20])).data
        Array([ 3022.,  9064.], dtype=float16)

    Args:
      tree: a pytree. `ScaledArray`s in it are converted too.
      dtype: the type of `data`.
      block_size: entries of the last axis per scale, or None for one scale per tensor.
    """
    format = Format(dtype, block_size)
    return jax.tree.map(
        lambda x: convert(x, format) if is_float(x) or isinstance(x, float) else x, tree, is_leaf=is_scaled
    )


def asarray(tree: Any) -> Any:
    """Turns each `ScaledArray` into a plain float32 array. Other leaves pass through."""
    return jax.tree.map(widened, tree, is_leaf=is_scaled)


def dynamic_rescale(tree: Any) -> Any:
    """Measures each scaled value afresh, and gives it the scale that fits. The identity on plain arrays.

    `autoscale` does this wherever it is needed, so training code never has to.
    """

    def rescale(x: Any) -> Any:
        if is_scaled(x):
            return convert(x, x.format)
        return markers.mark_rescale(x) if markers.inside_autoscale() and is_float(x) else x

    return jax.tree.map(rescale, tree, is_leaf=is_scaled)


def dynamic_rescale_grad(tree: Any) -> Any:
    """The identity, whose gradient goes through `dynamic_rescale`."""
    if not markers.inside_autoscale():
        return tree
    return jax.tree.map(
        lambda x: markers.mark_gradient_rescale(widened(x)) if is_float(x) else x, tree, is_leaf=is_scaled
    )


_state_types: list[type] = []


def register_state(cls: Any) -> Any:
    """Marks a pytree type whose leaves `autoscale` returns held as they were given: scaled or plain."""
    _state_types.append(cls)
    return cls


def is_state(x: Any) -> bool:
    return isinstance(x, tuple(_state_types))
