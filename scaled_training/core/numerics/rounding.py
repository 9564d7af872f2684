"""Rounds float32 to a narrow type's values, and converts between those values and the type.

Rounding saturates: a finite input never gives infinity or NaN. Ties go to even, and zero keeps its
sign. Infinity and NaN pass through, except that E4M3, which has no infinity, turns it into NaN.
The integer and 4-bit grids have neither: `scaling` puts them in the block's scale.
On a CPU the 8-bit types go through bit arithmetic, which it runs several times faster than `astype`.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..formats import BFLOAT16, E4M3, E5M2, FLOAT32, Format
from ..xla.mesh import explicit_spec
from ..xla.scheduling import kept_rounded
from . import packing

EXPONENT_MASK = 0x7F800000
MANTISSA_BITS = 23
_ROOT_TWO = np.float32(2**0.5)
# In 8 bits the full correction overshoots as a long decay ends, and shortens the steps by a tenth.
_CORRECTION = 0.9


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def constant_bits(value: float | np.floating) -> int:
    return int(np.float32(value).view(np.int32))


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
    return chance > (noise >> 8).astype(jnp.int32).astype(jnp.float32) * np.float32(2.0**-24)


def _for_divisors(fraction: jax.Array, gap: jax.typing.ArrayLike) -> jax.Array:
    """The chance that a second moment rounds up. `gap` is the distance between its neighbours, over the upper one.

    Adam divides by it, so unbiased noise would lengthen the steps. With this chance a small rise is unbiased, and a
    small fall is unbiased in the reciprocal. That cancels the effect while the moment hovers, and while it decays.
    """
    return fraction + fraction * fraction * (1 - fraction) * gap


def _logarithmic_code(x: jax.Array, format: Format, noise: jax.Array | None) -> jax.Array:
    mantissa = from_bits(bits_of(x) & ~EXPONENT_MASK | constant_bits(1.0))
    is_upper = mantissa >= _ROOT_TWO
    code = 2 * ((bits_of(x) - constant_bits(1.0)) >> MANTISSA_BITS) + 1 + is_upper.astype(jnp.int32)
    fraction = jnp.where(is_upper, (mantissa - _ROOT_TWO) * (1 / _ROOT_TWO), mantissa - 1) * (1 / (_ROOT_TWO - 1))
    code, fraction = jnp.where(x < 1, 0, code), jnp.where(x < 1, x, fraction)
    goes_up = fraction > 0.5 if noise is None else _happens(_for_divisors(fraction, 1 - 1 / _ROOT_TWO), noise)
    return jnp.minimum(code + goes_up.astype(jnp.int32), 2**format.bits - 1)


def encode(x: jax.Array, format: Format) -> jax.Array:
    """float32 values that the format holds exactly, as its data."""
    if format.bits == 4:
        return packing.pack(_half_byte(x, format))
    if format.dtype not in (E4M3.dtype, E5M2.dtype):
        return x.astype(format.dtype)
    return lax.platform_dependent(x, cpu=lambda x: _encode_bits(x, format), default=lambda x: x.astype(format.dtype))


def _half_byte(x: jax.Array, format: Format) -> jax.Array:
    if jnp.issubdtype(format.dtype, jnp.integer):
        return x.astype(jnp.int32) & 15
    grid, magnitude = format.grid, jnp.abs(x)
    normal = (bits_of(magnitude) - constant_bits(grid.smallest_normal / 2)) >> (MANTISSA_BITS - grid.mantissa_bits)
    subnormal = (magnitude * np.float32(1 / grid.smallest)).astype(jnp.int32)
    return jnp.where(magnitude < grid.smallest_normal, subnormal, normal) | ((bits_of(x) >> 28) & 8)


def _looked_up(code: jax.Array, format: Format) -> jax.Array:
    """Given arithmetic instead, a GPU holds a float32 moment rather than decode it twice. A CPU does the reverse."""
    sharding = jax.typeof(code).sharding if any(explicit_spec(code)) else None
    table = jnp.asarray(format.grid.values())
    return table.at[code].get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding)


def _from_half_byte(code: jax.Array, format: Format) -> jax.Array:
    if format.grid.is_logarithmic:
        halves = (code << (MANTISSA_BITS - 1)) + constant_bits(0.75)  # 1, 1.5, 2, 3, ...
        return jnp.where(
            code == 0, 0, from_bits(halves - (~code & 1) * (constant_bits(1.5) - constant_bits(_ROOT_TWO)))
        )
    if jnp.issubdtype(format.dtype, jnp.integer):
        return ((code ^ 8) - 8).astype(jnp.float32)
    shift = 10 - format.grid.mantissa_bits  # into float16's lowest exponents, subnormals included
    half = lax.bitcast_convert_type(
        (((code << 12) | (code << shift)) & (0x8000 | 7 << shift)).astype(jnp.uint16), jnp.float16
    )
    return half.astype(jnp.float32) * np.float32(format.grid.smallest_normal * 2**14)


def _encode_bits(x: jax.Array, format: Format) -> jax.Array:
    if format.dtype == E5M2.dtype:  # float16's upper byte
        code = lax.bitcast_convert_type(x.astype(jnp.float16), jnp.uint16) >> 8
    else:  # 2^-8 lines E4M3's exponents up with float16's, subnormals included
        half = lax.bitcast_convert_type((x * np.float32(2.0**-8)).astype(jnp.float16), jnp.uint16)
        code = jnp.minimum((half & 0x7FFF) >> 7, 0x7F) | ((half >> 8) & 0x80)
    return lax.bitcast_convert_type(code.astype(jnp.uint8), format.dtype)


def decode_as(data: jax.Array, format: Format, padding: int = 0) -> jax.Array:
    """A format's data as float32. This undoes `cast`."""
    if format.bits == 4:
        on_cpu, elsewhere = (functools.partial(decoder, format=format) for decoder in (_from_half_byte, _looked_up))
        return lax.platform_dependent(packing.unpack(data, padding), cpu=on_cpu, default=elsewhere)
    x = decode(data)
    return x if format.fold == 1 else jnp.where(x < 0, x * np.float32(-1 / format.fold), x)


def decode(data: jax.Array) -> jax.Array:
    """Data whose type says how to read it, as float32."""
    if data.dtype not in (E4M3.dtype, E5M2.dtype):
        return jnp.asarray(data).astype(jnp.float32)
    return lax.platform_dependent(data, cpu=_decode_bits, default=lambda data: data.astype(jnp.float32))


@jax.jit
def _decode_bits(data: jax.Array) -> jax.Array:
    code = lax.bitcast_convert_type(data, jnp.uint8).astype(jnp.uint16)
    if data.dtype == E5M2.dtype:
        return lax.bitcast_convert_type(code << 8, jnp.float16).astype(jnp.float32)
    half = lax.bitcast_convert_type(((code & 0x80) << 8) | ((code & 0x7F) << 7), jnp.float16)
    x = half.astype(jnp.float32) * np.float32(2.0**8)
    return jnp.where(jnp.abs(x) > E4M3.largest, np.float32(np.nan), x)


def cast(x: jax.Array, format: Format, noise: jax.Array | None = None) -> jax.Array:
    """float32 within the format's range to its data: to nearest, or stochastically given `noise`."""
    if format.grid.is_logarithmic:
        return packing.pack(_logarithmic_code(x, format, noise))
    if format.fold != 1:
        is_small = x < format.grid.smallest_normal
        x = jnp.where(is_small, jnp.maximum(x, 0) * np.float32(format.fold), x)
        x = round_nearest(x, format) if noise is None else round_stochastic(x, format, noise)
        return encode(jnp.where(is_small & (x > 0), -x, x), format)
    if noise is not None:
        return encode(round_stochastic(x, format, noise), format)
    if not format.grid.has_nan:
        return encode(round_nearest(x, format), format)

    def native(x: jax.Array) -> jax.Array:
        return kept_rounded(x.astype(format.dtype))

    if format.bits == 8:
        return lax.platform_dependent(x, cpu=lambda x: _encode_bits(round_nearest(x, format), format), default=native)
    return native(x) if format.bits == 16 else x
