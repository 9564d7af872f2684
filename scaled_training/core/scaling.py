"""Chooses scales, and moves values between float32 and `data * scale`.

A scale is a power of two from 2^-126 to 2^126, so it and its reciprocal are normal float32 numbers.
Zero, infinity and NaN live in the data alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import rounding
from .blocks import spread_blocks
from .formats import BFLOAT16, FLOAT32_MAX, Format
from .measuring import measure, measure_blocks
from .noise import noise_bits
from .rounding import EXPONENT_MASK, MANTISSA_BITS, bits_of, constant_bits, from_bits
from .scheduling import barrier

BLOCK_SCALE_DTYPE = jnp.float8_e8m0fnu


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


def measured_scale(x: jax.Array, format: Format) -> jax.Array:
    return barrier([measure(x, _scale_chooser(format))])[0]  # or each of its readers would compute it


def pack_block_scale(scale: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((bits_of(scale) >> MANTISSA_BITS).astype(jnp.uint8), BLOCK_SCALE_DTYPE)


def scale_per_entry(scale: jax.Array, data: jax.Array, block_size: int | None) -> jax.Array:
    """A stored scale as float32 that broadcasts against its data."""
    if scale.dtype == BLOCK_SCALE_DTYPE:
        scale = from_bits(lax.bitcast_convert_type(scale, jnp.uint8).astype(jnp.int32) << MANTISSA_BITS)
    if block_size is not None:
        return spread_blocks(scale, block_size, data)
    # `vmap` and `scan` stack scales along the leading axes.
    return jnp.expand_dims(scale, range(scale.ndim, data.ndim)) if scale.ndim else scale


@functools.partial(jax.jit, static_argnames=("format", "stay_positive"))
def narrow(
    x: jax.Array,
    format: Format,
    bound: jax.Array | None = None,
    seed: jax.Array | None = None,
    stay_positive: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns `(data, scale)` for float32 x.

    Args:
      x: the values.
      format: the format. A 0-d x has no axis for blocks, so pass a per-tensor one.
      bound: at least the largest finite magnitude of x, for a per-tensor format. Measured if None.
      seed: a uint32 scalar to round stochastically with. None rounds to nearest.
      stay_positive: never round a positive value to zero.
    """
    positive = x > 0
    if format.block_size is not None:
        scale = scale_for(measure_blocks(x, format.block_size), format)
        x = x * spread_blocks(rounding.reciprocal(scale), format.block_size, x)
        scale = pack_block_scale(scale)
    elif format.ceiling is not None:
        scale = measured_scale(x, format) if bound is None else scale_for(bound, format)
        x = x * rounding.reciprocal(scale)
    else:
        scale = jnp.ones((), jnp.float32)
    if format.ceiling is None and format.bits < 32:
        x = rounding.saturate(x, format)
    if stay_positive:
        x = jnp.where(positive, jnp.maximum(x, np.float32(format.smallest)), x)
    return rounding.cast(x, format, None if seed is None else noise_bits(seed, x.shape)), scale


@functools.partial(jax.jit, static_argnames=("format", "may_exceed"))
def quantize(x: jax.Array, format: Format, scale: jax.Array | None = None, may_exceed: bool = False) -> jax.Array:
    """The data that is nearest to float32 x under a given scale. It saturates if x `may_exceed` what was measured."""
    x = x if scale is None else x * rounding.reciprocal(scale)
    if format == BFLOAT16:  # XLA keeps this rounding without a barrier, so it can fuse with a transpose
        return lax.reduce_precision(rounding.saturate(x, format), 8, 7).astype(format.dtype)
    x = rounding.saturate(x, format) if may_exceed else x
    return rounding.cast(x, format) if format.bits == 8 else x.astype(format.dtype)


def two_factors(*scales: jax.Array) -> tuple[jax.Array, ...]:
    """At most two scales, with the product of these."""
    return scales if len(scales) < 2 else _even_halves(scales)


@jax.jit
def _even_halves(scales: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    a, b, *others = scales
    half = from_bits((((bits_of(a) & EXPONENT_MASK) >> 1) + ((bits_of(b) & EXPONENT_MASK) >> 1)) & EXPONENT_MASK)
    return half, functools.reduce(jnp.multiply, others, a * rounding.reciprocal(half) * b)


@jax.jit
def widen_product(data: jax.Array, scales: tuple[jax.Array, ...]) -> jax.Array:
    """`data` times each scale, as float32."""
    return functools.reduce(
        jnp.multiply, (scale_per_entry(scale, data, None) for scale in scales), rounding.decode(data)
    )


@functools.partial(jax.jit, static_argnames="block_size")
def widen_plainly(data: jax.Array, scale: jax.Array, block_size: int | None = None) -> jax.Array:
    return rounding.decode(data) * scale_per_entry(scale, data, block_size)


@functools.partial(jax.jit, static_argnames="block_size")
def widen(data: jax.Array, scale: jax.Array, block_size: int | None = None) -> jax.Array:
    """`data * scale` as float32. Whatever `narrow` made of finite values stays finite."""
    factor, ceiling = scale_per_entry(scale, data, block_size), Format(data.dtype).ceiling
    if ceiling is not None:
        # Under the largest scale, `finfo.max` rounds up to 2^128. One bit less in the factor brings it back.
        largest_scale = constant_bits(2.0 ** (128 - math.floor(math.log2(ceiling))))
        factor = from_bits(bits_of(factor) - (bits_of(factor) == largest_scale).astype(jnp.int32))
    return rounding.decode(data) * factor


@functools.partial(jax.jit, static_argnames="block_size")
def widen_saturating(data: jax.Array, scale: jax.Array, block_size: int | None = None) -> jax.Array:
    """The exact product, for any data and scale. Finite data gives finite values."""
    x = rounding.decode(data)
    product = x * scale_per_entry(scale, data, block_size)
    return jnp.where(jnp.abs(x) == np.inf, x, lax.clamp(-FLOAT32_MAX, product, FLOAT32_MAX))
