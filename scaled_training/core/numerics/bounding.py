"""The arithmetic of bounds on a tensor's rows. A bound has the rows' axes, which are the tensor's first `rank`."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from ..formats import FLOAT32_MAX, Format
from . import scaling

# Quantizing a row can lengthen it by an eighth, and the steps after a matmul round too.
_MARGIN = np.float32(1.25)
_LEAST_SQUARABLE = np.float32(2.0**-40)


@functools.partial(jax.jit, static_argnames=("format", "axes", "kept"))
def largest_norms(
    x: jax.Array, scale: jax.Array, format: Format, axes: tuple[int, ...], kept: tuple[int, ...]
) -> jax.Array:
    """The L2 norms along `axes`, and then their maximum over all but the `kept` axes. x fits the format's scale."""
    largest = (jnp.max(scale, axes, keepdims=True) if scale.ndim else scale) * np.float32(format.largest)
    # Where the squares leave float32's range, the largest entry has to do.
    ceiling = largest * np.float32(math.sqrt(math.prod(x.shape[axis] for axis in axes)))
    norms = jnp.sqrt(jnp.sum(x * x, axes, keepdims=True))
    norms = jnp.where((largest > _LEAST_SQUARABLE) & (norms < ceiling), norms, ceiling)
    return jnp.max(norms, [axis for axis in range(x.ndim) if axis not in kept])


def of_matmul(row_norms: jax.Array, column_norms: jax.Array) -> jax.Array:
    """A weight has only the batch axes, which come first."""
    return row_norms * jnp.expand_dims(column_norms, range(column_norms.ndim, row_norms.ndim))


def of_values(x: jax.Array, rank: int, sign: int) -> jax.Array:
    return jnp.max(sign * jnp.asarray(x, jnp.float32), range(rank, jnp.ndim(x)))


def of_reciprocal(x: jax.Array, rank: int) -> jax.Array:
    return of_values(1 / jnp.abs(jnp.asarray(x, jnp.float32)), rank, 1)


def of_line(x: jax.Array, limit: float, offset: float, slope: float) -> jax.Array:
    """`min(limit, offset + slope * x)`, where x is positive."""
    return jnp.minimum(offset + slope * jnp.clip(x, 0, FLOAT32_MAX), min(limit, float(FLOAT32_MAX)))


def larger(*bounds: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, bounds)


def reshaped(bound: jax.Array, before: tuple[int, ...], after: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(bound, before).reshape(after)


def row_scales(bound: jax.Array, format: Format, shape: tuple[int, ...]) -> jax.Array:
    """The scales, of this shape, under which no row exceeds the format."""
    scales = scaling.scale_for(jnp.abs(bound) * _MARGIN, format)
    return jnp.broadcast_to(jnp.expand_dims(scales, range(scales.ndim, len(shape))), shape)
