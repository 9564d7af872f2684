"""Rounds float32 to the values of a format, to nearest or stochastically.

Ties go to even, and zero keeps its sign where the format has both. Infinity and NaN pass through, except that a format
without infinity turns it into NaN. The integer and 4-bit grids have neither: `scaling` puts them in the block's scale.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..formats import BFLOAT16, FLOAT32, Format
from ..grids import GRIDS, ROOT_TWO, Logarithmic, ShortFloat16
from ..xla.scheduling import committed_cast
from . import packing
from .bits import EXPONENT_MASK, MANTISSA_BITS, bits_of, constant_bits, from_bits
from .noise import uniform

# In 8 bits the full correction overshoots as a long decay ends, and shortens the steps by a tenth.
_CORRECTION = 0.9


def reciprocal(power_of_two: jax.Array) -> jax.Array:
    """Exact on every platform, which division is not."""
    return from_bits(2 * constant_bits(1.0) - bits_of(power_of_two))


def saturate(x: jax.Array, format: Format) -> jax.Array:
    """Brings finite values within the format's range."""
    largest = np.float32(format.largest)
    return jnp.where(jnp.abs(x) == np.inf, x, lax.clamp(-largest, x, largest))


def _spacing(x: jax.Array, format: Format) -> jax.Array:
    """The gap between the format's values around x."""
    binade = jnp.maximum(bits_of(x) & EXPONENT_MASK, constant_bits(format.grid.smallest_normal))
    return from_bits(binade - (format.grid.mantissa_bits << MANTISSA_BITS))


def round_nearest(x: jax.Array, format: Format) -> jax.Array:
    """The nearest value of a format that has a scale, as float32. x is within the format's range, or not finite."""
    spacing = _spacing(x, format)
    return jnp.round(x * reciprocal(spacing)) * spacing


def round_up(x: jax.Array, format: Format) -> jax.Array:
    spacing = _spacing(x, format)
    return jnp.ceil(x * reciprocal(spacing)) * spacing


def round_stochastic(x: jax.Array, format: Format, noise: jax.Array) -> jax.Array:
    """One of the two neighbouring values, as float32. In a signed format the mean over uint32 `noise` is x."""
    if format.dtype == FLOAT32.dtype:
        return x
    if format.dtype == BFLOAT16.dtype:
        rounded = from_bits((bits_of(x) + (noise >> 16).astype(jnp.int32)) & -0x10000)
        return jnp.where(jnp.isfinite(x), rounded, x)
    spacing = _spacing(x, format)
    steps = x * reciprocal(spacing)
    below = jnp.floor(steps)
    chance = (
        steps - below if format.signed or format.bits > 8 else _for_divisors(steps - below, _CORRECTION / (below + 1))
    )
    return jnp.where(_happens(chance, noise), below + 1, below) * spacing


def _happens(chance: jax.Array, noise: jax.Array) -> jax.Array:
    # Comparing, unlike floor(steps + uniform), can't move a value that is already representable.
    return chance > uniform(noise)


def _for_divisors(fraction: jax.Array, gap: jax.typing.ArrayLike) -> jax.Array:
    """The chance that a second moment rounds up. `gap` is the distance between its neighbours, over the upper one.

    Adam divides by it, so unbiased noise would lengthen the steps. With this chance a small rise is unbiased, and a
    small fall is unbiased in the reciprocal. That cancels the effect while the moment hovers, and while it decays.
    """
    return fraction + fraction * fraction * (1 - fraction) * gap


def _logarithmic_data(x: jax.Array, grid: Logarithmic, noise: jax.Array | None) -> jax.Array:
    code, fraction = grid.locate(x)
    goes_up = fraction > 0.5 if noise is None else _happens(_for_divisors(fraction, 1 - 1 / ROOT_TWO), noise)
    return packing.pack(jnp.minimum(code + goes_up.astype(jnp.int32), 2**grid.bits - 1))


def decode_as(data: jax.Array, format: Format, padding: int = 0) -> jax.Array:
    """A format's data as float32. This undoes `cast`."""
    x = format.grid.decode(data) if format.bits == 4 else decode(data)
    if padding:
        return x[..., :-1]
    return x if format.underflow_gain == 1 else jnp.where(x < 0, x * np.float32(-1 / format.underflow_gain), x)


def decode(data: jax.Array) -> jax.Array:
    """Data whose type says how to read it, as float32."""
    return GRIDS[data.dtype].decode(data)


def cast(x: jax.Array, format: Format, noise: jax.Array | None = None) -> jax.Array:
    """float32 within the format's range to its data: to nearest, or stochastically given `noise`."""
    grid = format.grid
    if isinstance(grid, Logarithmic):
        return _logarithmic_data(x, grid, noise)
    if format.underflow_gain != 1:
        is_small = x < grid.smallest_normal
        x = jnp.where(is_small, jnp.maximum(x, 0) * np.float32(format.underflow_gain), x)
        x = round_nearest(x, format) if noise is None else round_stochastic(x, format, noise)
        return grid.encode(jnp.where(is_small & (x > 0), -x, x))
    if noise is not None:
        return grid.encode(round_stochastic(x, format, noise))
    if grid.needs_blocks:
        return grid.encode(round_nearest(x, format))
    return committed_cast(nearest_data(x, format)) if format.bits < 32 else x


def nearest_data(x: jax.Array, format: Format) -> jax.Array:
    """As `cast`, for a signed float of 8 bits or more. A GPU may skip this if a widening cast follows it."""
    grid = format.grid
    if format.bits > 8:
        return x.astype(format.dtype)
    if not isinstance(grid, ShortFloat16):
        return grid.encode(round_nearest(x, format))
    return lax.platform_dependent(
        x, cpu=lambda x: grid.encode_on_cpu(round_nearest(x, format)), default=lambda x: x.astype(format.dtype)
    )
