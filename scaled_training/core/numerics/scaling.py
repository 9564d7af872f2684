"""Chooses scales, and moves values between float32 and `data * scale`.

A scale is a power of two from 2^-126 to 2^126, so it and its reciprocal are normal float32 numbers.
Zero, infinity and NaN live in the data alone. Where the data has no NaN, a block that held one has a NaN for its scale.
NVFP4's two scales are the exception: neither is a power of two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..formats import BFLOAT16, E4M3, FLOAT32_MAX, Format
from ..layout import PLAIN, Layout
from ..xla.scheduling import barrier
from . import rounding
from .bits import EXPONENT_MASK, MANTISSA_BITS, bits_of, constant_bits, from_bits
from .blocks import spread_blocks
from .measuring import measure, measure_blocks, measure_rows
from .noise import noise_bits

BLOCK_SCALE_DTYPE = jnp.uint8  # the bits of an E8M0, a type that TPUs lack


def scale_for(bound: jax.Array, format: Format) -> jax.Array:
    """The least scale that brings `bound` to the format's ceiling or below.

    Rounding up never clips. OCP's formula for MX rounds down, and a clipped entry can never grow.
    """
    if format.ceiling is None:
        return jnp.ones_like(bound)
    bits = jnp.clip(bits_of(bound), constant_bits(format.ceiling * 2.0**-126), constant_bits(FLOAT32_MAX))
    return from_bits((bits - constant_bits(format.ceiling) + constant_bits(2.0) - 1) & EXPONENT_MASK)


@functools.cache
def _scale_chooser(format: Format) -> Callable[[jax.Array], jax.Array]:
    return functools.partial(scale_for, format=format)


def measured_scale(x: jax.Array, format: Format, row_axes: tuple[int, ...] | None = None) -> jax.Array:
    """The tensor's scale, or one for each row along these axes."""
    if row_axes is not None:
        return scale_for(measure_rows(x, row_axes), format)
    return barrier([measure(x, _scale_chooser(format))])[0]  # or each of its readers would compute it


class Fitted(NamedTuple):
    """Values within a format's range, each block's scale as float32, and any scale that the whole tensor has too."""

    values: jax.Array
    scales: jax.Array
    outer: tuple[jax.Array, ...]


def fit_blocks(x: jax.Array, format: Format, axes: Sequence[int], may_clip: bool = True) -> Fitted:
    """Scales the blocks of float32 x. An E4M3 scale is the nearest one, or the next one up unless it `may_clip`."""
    if format.grid.is_logarithmic:
        x = jnp.where(x < 0, np.float32(np.nan), x)
    largest = measure_blocks(x, format.block, axes, format.grid.has_nan)
    if format.scale is None:
        scales, outer = scale_for(largest, format), tuple[jax.Array, ...]()
        values = x * spread_blocks(rounding.reciprocal(scales), format.block, axes, x)
    else:
        whole = jnp.maximum(measure(x) / np.float32(format.largest * E4M3.largest), np.float32(2.0**-116))
        wanted, outer = jnp.minimum(largest / np.float32(format.largest) / whole, E4M3.largest), (whole,)
        scales = rounding.round_nearest(wanted, E4M3) if may_clip else rounding.round_up(wanted, E4M3)
        inverse = jnp.where(scales > 0, 1 / (scales * whole), 0)
        values = rounding.saturate(x * spread_blocks(inverse, format.block, axes, x), format)
    return Fitted(values, scales if format.grid.has_nan else jnp.where(jnp.isfinite(largest), scales, np.nan), outer)


def pack_block_scale(scale: jax.Array, format: Format) -> jax.Array:
    if format.scale is not None:
        return E4M3.grid.encode(scale)
    return (bits_of(scale) >> MANTISSA_BITS).astype(BLOCK_SCALE_DTYPE)


def unpack_scale(scale: jax.Array) -> jax.Array:
    """A stored scale as float32."""
    if scale.dtype == BLOCK_SCALE_DTYPE:
        return from_bits(scale.astype(jnp.int32) << MANTISSA_BITS)
    return rounding.decode(scale)


def _last_axes(x: jax.Array, format: Format) -> range:
    return range(x.ndim - len(format.block), x.ndim)


def _stacked(scale: jax.Array, x: jax.Array) -> jax.Array:
    """`vmap` and `scan` stack a tensor's scale along the leading axes."""
    return jnp.expand_dims(scale, range(scale.ndim, x.ndim)) if scale.ndim else scale


@functools.partial(jax.jit, static_argnames=("format", "stay_positive"))
def quantize(
    x: jax.Array,
    format: Format,
    bound: jax.Array | None = None,
    seed: jax.Array | None = None,
    stay_positive: bool = False,
) -> tuple[jax.Array, ...]:
    """Returns the data and the scale for x, and then any outer scale.

    Args:
      x: the values.
      format: the format, which suits the rank of x.
      bound: at least the largest finite magnitude of x, for a per-tensor format. Measured if None.
      seed: a uint32 scalar to round stochastically with. None rounds to nearest.
      stay_positive: never round a positive value to zero.
    """
    x = x.astype(jnp.float32)
    positive, outer = x > 0, tuple[jax.Array, ...]()
    if format.block:
        x, scale, outer = fit_blocks(x, format, _last_axes(x, format), may_clip=seed is None)
        scale = pack_block_scale(scale, format)
    elif format.ceiling is not None:
        scale = measured_scale(x, format) if bound is None else scale_for(bound, format)
        x = x * rounding.reciprocal(scale)
    else:
        scale = jnp.ones((), jnp.float32)
    if format.ceiling is None and format.bits < 32:
        x = rounding.saturate(x, format)
    if stay_positive:
        x = jnp.where(positive, jnp.maximum(x, np.float32(format.smallest)), x)
    return rounding.cast(x, format, None if seed is None else noise_bits(seed, x.shape)), scale, *outer


@functools.partial(jax.jit, static_argnames=("format", "may_exceed"))
def quantize_under(x: jax.Array, format: Format, scale: jax.Array | None = None, may_exceed: bool = False) -> jax.Array:
    """The data that is nearest to float32 x under a given scale. It saturates if x `may_exceed` what was measured."""
    x = x if scale is None else x * rounding.reciprocal(scale)
    if format == BFLOAT16:  # XLA keeps this rounding without a barrier, so it can fuse with a transpose
        return lax.reduce_precision(rounding.saturate(x, format), 8, 7).astype(format.dtype)
    x = rounding.saturate(x, format) if may_exceed else x
    return rounding.nearest_data(x, format)


def two_factors(*scales: jax.Array) -> tuple[jax.Array, ...]:
    """At most two scales, with the product of these."""
    return scales if len(scales) < 2 else _even_halves(scales)


@jax.jit
def _even_halves(scales: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    a, b, *others = scales
    half = from_bits((((bits_of(a) & EXPONENT_MASK) >> 1) + ((bits_of(b) & EXPONENT_MASK) >> 1)) & EXPONENT_MASK)
    return half, functools.reduce(jnp.multiply, others, a * rounding.reciprocal(half) * b)


@functools.partial(jax.jit, static_argnames=("layout", "saturate"))
def dequantize(data: jax.Array, *scales: jax.Array, layout: Layout = PLAIN, saturate: bool = False) -> jax.Array:
    """`data` times its scales, as float32. Whatever `quantize` made of finite values stays finite.

    Args:
      data: held as `layout` says.
      scales: a `ScaledArray`'s, or the several that a product carries, or none.
      layout: as a `ScaledArray`'s.
      saturate: keep the product finite for any finite data and scale, as ones that were made by hand need.
    """
    if len(scales) != 1 + layout.has_outer_scale:
        return functools.reduce(jnp.multiply, (_stacked(scale, data) for scale in scales), rounding.decode(data))
    format = layout.format(data)
    x = rounding.decode_as(data, format, layout.padding)
    scale = unpack_scale(scales[0])
    if layout.has_outer_scale:
        scale = scale * _stacked(scales[1], scale)
    if not saturate:
        return x * _spread(_below_overflow(scale, format), format, x)
    factor = _spread(scale, format, x)
    product = jnp.where(jnp.abs(x) == np.inf, x, lax.clamp(-FLOAT32_MAX, x * factor, FLOAT32_MAX))
    return product if format.grid.has_nan else jnp.where(jnp.isfinite(factor), product, np.nan)


def _below_overflow(scale: jax.Array, format: Format) -> jax.Array:
    """Under the largest scale, `finfo.max` rounds up to 2^128. One bit less in the scale brings it back."""
    if format.ceiling is None:
        return scale
    largest_scale = constant_bits(2.0 ** (128 - math.floor(math.log2(format.ceiling))))
    return from_bits(bits_of(scale) - (bits_of(scale) == largest_scale).astype(jnp.int32))


def _spread(scale: jax.Array, format: Format, x: jax.Array) -> jax.Array:
    """The scale, in a shape that broadcasts against x."""
    return spread_blocks(scale, format.block, _last_axes(x, format), x) if format.block else _stacked(scale, x)
