"""Converts trees to and from `ScaledArray`s, and stores new values in old ones' formats."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .formats import Format
from .layout import PLAIN, Layout
from .numerics import noise, rounding, scaling, unit_scale
from .scaled_array import ScaledArray, checked, dequantized, dequantized_cheaply, is_quantized, is_scaled
from .sharding import leaf_sharding, mesh_sharding
from .tracing import markers
from .xla import scheduling
from .xla.mesh import vary_like


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_float(x: Any) -> bool:
    return is_scaled(x) or (is_array(x) and jnp.issubdtype(x.dtype, jnp.floating))


def to_scaled(
    x: jax.Array, format: Format, seed: jax.Array | None = None, stay_positive: bool = False, like: Layout = PLAIN
) -> ScaledArray:
    """x in `format`, with a measured scale. If `like` is a parameter's layout, the result is such a parameter."""
    format = format.for_rank(x.ndim)
    parts = scaling.quantize(x, format, unit_scale.bound_for(x, format, like), seed, stay_positive)
    return ScaledArray.of(Layout.of(format, x.shape).like(like), *parts)


def in_format(x: Any, format: Format, like: Layout = PLAIN) -> ScaledArray:
    """x's bits, if it has that format. Otherwise its values, rounded to nearest."""
    if is_scaled(x) and x.format == format:
        return held_like(x, like)
    return to_scaled(jnp.asarray(dequantized(x)), format, stay_positive=not format.signed, like=like)


def held_like(x: ScaledArray, layout: Layout) -> ScaledArray:
    """x's bits, as the parameter that has this layout: frozen if that is, with the same origin and policy."""
    return ScaledArray.of(x.layout.like(layout), **x.parts())


def zeros_like(x: jax.Array, format: Format) -> ScaledArray:
    """What `to_scaled` gives for zeros of this shape, without measuring them."""
    like = jax.eval_shape(lambda x: to_scaled(x, format), x)
    if like.layout.has_outer_scale:
        return to_scaled(jnp.zeros_like(x), format)
    scale = scaling.scale_for(jnp.zeros_like(like.scale, jnp.float32), like.format)
    scale = scale if like.block_size is None else scaling.pack_block_scale(scale, format)
    return ScaledArray.of(like.layout, jnp.zeros_like(like.data if format.bits == 4 else x, like.data.dtype), scale)


def convert(x: Any, format: Format, like: Layout = PLAIN) -> Any:
    """One float leaf in `format`, rounded to nearest and sharded as it was."""
    format.check_storable()
    sharding = mesh_sharding(x)
    x = jnp.asarray(dequantized(x))
    if markers.inside_autoscale():
        return _mark_conversion(x.astype(jnp.float32), format)
    scaled = to_scaled(markers.refuse_derivative(x), format, like=like)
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
    """`new` in `old`'s format, rounded stochastically; or, if `keep_old`, `old` bit for bit."""
    if is_scaled(old):
        return _store_scaled(new.astype(jnp.float32), checked(old), seed, keep_old, stay_positive)
    old, new = jnp.asarray(old), jnp.asarray(new)
    if old.dtype.itemsize == 2 and new.dtype == jnp.float32:
        new = round_stochastically(new, seed, old.dtype)
    new = new.astype(old.dtype)
    if markers.inside_autoscale() and old.dtype == jnp.float32:
        return markers.store_p.bind(new, old, seed, keep_old, format=None, stay_positive=stay_positive)
    return new if keep_old is False else jnp.where(keep_old, old, new)


@jax.jit(static_argnames="dtype")
def round_stochastically(x: jax.Array, seed: jax.Array, dtype: Any) -> jax.Array:
    """float32 x, rounded to a neighbouring value of a 16-bit type, with no scale."""
    return rounding.round_stochastic(x, Format(dtype), noise.noise_bits(seed, x.shape))


def _store_scaled(new: jax.Array, old: ScaledArray, seed: Any, keep_old: Any, stay_positive: bool) -> ScaledArray:
    format = old.format
    if format.ceiling is None and not old.raw_scale.ndim:  # Its type has the range, so its scale never has to change.
        data, _ = scaling.quantize(new * (1 / old.raw_scale), format, seed=seed, stay_positive=stay_positive)
        parts = [data, old.raw_scale]
    else:
        parts = list(to_scaled(new, format, seed, stay_positive, like=old.layout).parts().values())
    if keep_old is not False:
        parts = [_select(keep_old, *pair) for pair in zip(old.parts().values(), parts, strict=True)]
    return ScaledArray.of(old.layout, *parts).succeeding(old)


def after_storing(x: jax.Array, stored: Any) -> jax.Array:
    """x. A CPU computes it only after `store` has measured another tensor, so that the two can share a buffer."""
    if is_scaled(stored):
        is_measured = stored.raw_scale.ndim == 0 and stored.format.ceiling is not None
        return scheduling.pinned(scheduling.wait_for(x, stored.scale)) if is_measured else x
    return scheduling.wait_for(x, stored) if markers.inside_autoscale() and is_float(stored) else x


def _select(keep_old: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    if new is old:
        return old
    if new.dtype.itemsize > 1:
        return jnp.where(keep_old, old, new)
    # XLA's CPU backend would convert 8-bit floats to a wider type and back, only to choose between them.
    old_bytes, new_bytes = (jax.lax.bitcast_convert_type(vary_like(x, new), jnp.uint8) for x in (old, new))
    return jax.lax.bitcast_convert_type(jnp.where(keep_old, old_bytes, new_bytes), new.dtype)


def as_scaled_array(tree: Any, dtype: Any = jnp.float16, *, block_size: Any = None) -> Any:
    """Turns each float leaf into a `ScaledArray`, rounding to nearest. Other leaves pass through.

        >>> st.as_scaled_array(jnp.array([1e-20, 3e-20])).data
        Array([ 3022.,  9064.], dtype=float16)

    Args:
      tree: a pytree. `ScaledArray`s in it are converted too.
      dtype: the type of `data`, as `Format` takes it; or a whole `Format`.
      block_size: entries of the last axis per scale, `(rows, columns)` of the last two, or None for one per tensor.
    """
    format = dtype if isinstance(dtype, Format) and block_size is None else Format(dtype, block_size)
    return jax.tree.map(
        lambda x: convert(x, format) if is_float(x) or isinstance(x, ScaledArray | float) else x,
        tree,
        is_leaf=is_quantized,
    )


def asarray(tree: Any) -> Any:
    """The tree as `autoscale` shows it, with float32 for each `ScaledArray`. `st.asarray` also reads a `Moment`."""
    return jax.tree.map(dequantized, tree, is_leaf=is_scaled)


def as_float32(tree: Any) -> Any:
    """What an optimizer is given: float32 for `ScaledArray`s and for 16-bit arrays."""

    def upcast(x: Any) -> Any:
        return x.astype(jnp.float32) if has_16_bits(x) else dequantized_cheaply(x)

    return jax.tree.map(upcast, tree, is_leaf=is_scaled)


def has_16_bits(x: Any) -> bool:
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)


def dynamic_rescale(tree: Any) -> Any:
    """Measures each scaled value afresh, and gives it the scale that fits. The identity on plain arrays.

    `autoscale` does this wherever it is needed, so training code never has to.
    """

    def rescale(x: Any) -> Any:
        if is_scaled(x):
            return convert(x, x.format, like=x.layout)
        return markers.mark_rescale(x) if markers.inside_autoscale() and is_float(x) else x

    return jax.tree.map(rescale, tree, is_leaf=is_scaled)


def dynamic_rescale_grad(tree: Any) -> Any:
    """The identity, whose gradient goes through `dynamic_rescale`."""
    if not markers.inside_autoscale():
        return tree
    return jax.tree.map(
        lambda x: markers.mark_gradient_rescale(dequantized(x)) if is_float(x) else x, tree, is_leaf=is_scaled
    )


_state_types: list[type] = []


def register_state(cls: Any) -> Any:
    """Marks a pytree type whose leaves `autoscale` returns in the formats that they were given in."""
    _state_types.append(cls)
    return cls


def is_state(x: Any) -> bool:
    """Whether it has such a type, or is what `nnx.split` makes of objects with an optimizer among them."""
    if isinstance(x, nnx.State):
        return any(isinstance(variable, nnx.OptState) for _, variable in nnx.to_flat_state(x))
    return isinstance(x, tuple(_state_types))
