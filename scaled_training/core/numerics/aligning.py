"""Moves scales that vary along a matmul's contraction into the data of one operand.

The row with the largest scale keeps its data. The others' shrinks by a power of two, so it loses only what falls below
the format's range.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ..formats import Format
from . import rounding
from .bits import MANTISSA_BITS, constant_bits, from_bits
from .groups import group_of_rows

Scales = tuple[jax.Array, ...]


@functools.partial(jax.jit, static_argnames=("format", "axes"))
def align(data: jax.Array, scales: Scales, format: Format, axes: tuple[int, ...]) -> tuple[jax.Array, Scales]:
    """The same values under scales that are constant along these axes: the largest product of the given ones."""
    exponents = _exponent_sums(scales)
    largest = jnp.max(exponents, axes, keepdims=True)
    return _shifted(data, largest - exponents, format), _factors(largest, len(scales))


@functools.partial(jax.jit, static_argnames="format")
def align_groups(data: jax.Array, scales: Scales, format: Format, sizes: jax.Array) -> tuple[jax.Array, Scales]:
    """The same, with scales for each group of rows. A rarely used expert would lose its gradient to the others'."""
    exponents = _exponent_sums(scales)
    groups = group_of_rows(sizes, exponents.size)
    largest = jnp.maximum(jax.ops.segment_max(exponents.ravel(), groups, len(sizes)), len(scales))
    shifts = largest.at[groups].get(mode="clip").reshape(exponents.shape) - exponents
    return _shifted(data, shifts, format), _factors(largest, len(scales))


def _exponent_sums(scales: Scales) -> jax.Array:
    """Unsigned, as a GPU's compiler builds each signed maximum anew."""
    return functools.reduce(jnp.add, (lax.bitcast_convert_type(x, jnp.uint32) >> MANTISSA_BITS for x in scales))


def _shifted(data: jax.Array, shifts: jax.Array, format: Format) -> jax.Array:
    factor = from_bits(constant_bits(1.0) - (jnp.minimum(shifts, 127) << MANTISSA_BITS))
    return rounding.nearest_data(rounding.decode(data) * factor, format)


def _factors(exponents: jax.Array, count: int) -> Scales:
    """That many scales, as their product may not fit float32."""
    return tuple(from_bits((exponents + index) // count << MANTISSA_BITS) for index in range(count))
