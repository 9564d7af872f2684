"""Measures tensors. Maxima ignore infinity and NaN, and are taken over bit patterns, which vectorize."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..xla.mesh import explicit_spec
from .bits import EXPONENT_MASK, MANTISSA_BITS, from_bits
from .blocks import split_blocks

# Bit patterns are unsigned, and shifted past the sign. A GPU's compiler builds each signed maximum anew, with Triton.
_ONE_BINADE = np.uint32(2 << MANTISSA_BITS)
# XLA's CPU backend splits a reduction over a longer axis into several kernels, and fuses no producer into them.
_LONGEST_FUSED_AXIS = 32


def _unsigned_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.uint32) << 1


def _magnitude_bits(x: jax.Array) -> jax.Array:
    """Integers that order as the magnitudes do, a binade up: infinity and NaN wrap around to the bottom."""
    return _unsigned_bits(x) + _ONE_BINADE


def _magnitude(largest_bits: jax.Array) -> jax.Array:
    return from_bits((jnp.maximum(largest_bits, _ONE_BINADE) - _ONE_BINADE) >> 1)


def _short_axes(length: int) -> list[int]:
    factor = next((n for n in range(_LONGEST_FUSED_AXIS, 1, -1) if length % n == 0), None)
    return [length] if length <= _LONGEST_FUSED_AXIS or factor is None else [*_short_axes(length // factor), factor]


def _largest(bits: jax.Array, finish: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`finish(max(bits))`, for a `finish` that never decreases."""

    def plain(bits: jax.Array) -> jax.Array:
        return finish(jnp.max(bits, initial=0))

    def in_one_kernel(bits: jax.Array) -> jax.Array:
        # Between the two reductions `finish` is computed once. After them it would be, in each of its consumers.
        pieces = [_short_axes(length) for length in bits.shape]
        # XLA undoes a reshape that only touches reduced axes, so the first piece of a split axis is kept.
        kept = 1 + next((axis for axis, lengths in enumerate(pieces) if len(lengths) > 1), 0)
        bits = bits.reshape([n for lengths in pieces for n in lengths])
        return jnp.max(finish(jnp.max(bits, axis=range(kept, bits.ndim))))

    if bits.size <= 1 or any(explicit_spec(bits)):
        return plain(bits)
    return lax.platform_dependent(bits, cpu=in_one_kernel, default=plain)


@jax.jit(static_argnames="then")
def measure(x: jax.Array, then: Callable[[jax.Array], jax.Array] | None = None) -> jax.Array:
    """The largest finite magnitude as a float32 scalar, or 0 if there is none; optionally through an increasing map."""
    return _largest(_magnitude_bits(x), lambda bits: _magnitude(bits) if then is None else then(_magnitude(bits)))


@jax.jit(static_argnames="axes")
def measure_rows(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The largest finite magnitudes along these axes, which stay with a size of 1."""
    return _magnitude(jnp.max(_magnitude_bits(x), axis=axes, keepdims=True, initial=0))


def measure_blocks(x: jax.Array, block: Sequence[int], axes: Sequence[int], finite_only: bool = True) -> jax.Array:
    """Each block's largest magnitude. Unless `finite_only`, that is infinity or NaN where the block holds one."""
    bits = _magnitude_bits(x) if finite_only else _unsigned_bits(x)
    for size, axis in sorted(zip(block, axes, strict=True), key=lambda pair: -pair[1]):
        bits = jnp.max(split_blocks(bits, size, axis), axis=axis + 1, initial=0)
    return _magnitude(bits) if finite_only else from_bits(bits >> 1)


@jax.jit
def _non_finite(x: jax.Array) -> jax.Array:
    if x.dtype != jnp.float32:
        return jnp.any(~jnp.isfinite(x)).astype(jnp.float32)
    return _largest(_unsigned_bits(x), lambda bits: (bits >= np.uint32(EXPONENT_MASK << 1)).astype(jnp.float32))


def any_non_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    # XLA copies a cheap expression into every consumer, which for a whole model makes compiling quadratic.
    # It computes a square root only once.
    return jnp.sqrt(sum(map(_non_finite, arrays), np.float32(0))) > 0.5
