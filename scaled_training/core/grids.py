"""The values that one entry can take, and how they are encoded. A new format is a line in `GRIDS`."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .numerics import packing
from .numerics.bits import MANTISSA_BITS, bits_of, constant_bits, from_bits
from .xla.mesh import explicit_spec

ROOT_TWO = np.float32(2**0.5)
_FLOAT16 = jnp.finfo(jnp.float16)


@dataclasses.dataclass(frozen=True)
class Grid:
    """Zero, and magnitudes up to `largest`. This base class is for a type that `astype` converts well.

    Each binade from `smallest_normal` up has `2 ** mantissa_bits` values, and the spacing below it stays the same. So
    integers are a grid that ends below its smallest normal value.

    Attributes:
      ceiling: the largest magnitude that scaling gives the data, or None if the type's range needs no scale.
      partner: the grid that a matmul's other operand takes, if no chip multiplies two operands of this one.
    """

    name: str
    dtype: np.dtype
    bits: int
    mantissa_bits: int
    smallest_normal: float
    largest: float
    ceiling: float | None
    partner: str | None = None

    @property
    def smallest(self) -> float:
        """The least positive value. float32's subnormals don't count: hardware flushes them."""
        return self.smallest_normal * 2.0 ** -(self.mantissa_bits if self.ceiling else 0)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def has_nan(self) -> bool:
        """Whether a code stands for NaN. Without one, a block's scale holds it."""
        return self.bits >= 8 and self.is_float

    @property
    def needs_blocks(self) -> bool:
        """Whether it has too few values for a stored tensor with one scale."""
        return self.bits < 8 or not self.is_float

    @property
    def is_logarithmic(self) -> bool:
        return isinstance(self, Logarithmic)

    def encode(self, x: jax.Array) -> jax.Array:
        """float32 values that lie on the grid, as data."""
        return x.astype(self.dtype)

    def decode(self, data: jax.Array) -> jax.Array:
        return jnp.asarray(data).astype(jnp.float32)


class SingleZeroFloat8(Grid):
    """AMD's FNUZ kind, whose only NaN has the code of a negative zero. XLA's own cast may turn -0 into that NaN."""

    def encode(self, x: jax.Array) -> jax.Array:
        code = _magnitude_code(x, self)
        signed = jnp.where((x < 0) & (code > 0), code | 0x80, code)
        return lax.bitcast_convert_type(jnp.where(jnp.isfinite(x), signed, 0x80).astype(jnp.uint8), self.dtype)


class ShortFloat16(Grid):
    """An 8-bit float whose codes are float16's with fewer bits. An accelerator casts to it, and a CPU shifts bits."""

    @property
    def _exponent_offset(self) -> np.float32:
        """The factor that lines its exponents up with float16's, subnormals included."""
        return np.float32(float(_FLOAT16.smallest_normal) / self.smallest_normal)

    @property
    def _shift(self) -> int:
        return _FLOAT16.nmant - self.mantissa_bits

    def encode(self, x: jax.Array) -> jax.Array:
        return lax.platform_dependent(x, cpu=self.encode_on_cpu, default=super().encode)

    def decode(self, data: jax.Array) -> jax.Array:
        return lax.platform_dependent(data, cpu=self._decode_by_shifting, default=super().decode)

    def encode_on_cpu(self, x: jax.Array) -> jax.Array:
        if self._shift == 8:  # float16's upper byte
            code = lax.bitcast_convert_type(x.astype(jnp.float16), jnp.uint16) >> 8
        else:  # the last code is NaN
            half = lax.bitcast_convert_type((x * self._exponent_offset).astype(jnp.float16), jnp.uint16)
            code = jnp.minimum((half & 0x7FFF) >> self._shift, 0x7F) | ((half >> 8) & 0x80)
        return lax.bitcast_convert_type(code.astype(jnp.uint8), self.dtype)

    @jax.jit(static_argnums=0)
    def _decode_by_shifting(self, data: jax.Array) -> jax.Array:
        code = lax.bitcast_convert_type(data, jnp.uint8).astype(jnp.uint16)
        if self._shift == 8:
            return lax.bitcast_convert_type(code << 8, jnp.float16).astype(jnp.float32)
        half = lax.bitcast_convert_type(((code & 0x80) << 8) | ((code & 0x7F) << self._shift), jnp.float16)
        x = half.astype(jnp.float32) * (1 / self._exponent_offset)
        return jnp.where(jnp.abs(x) > self.largest, np.float32(np.nan), x)


class HalfByte(Grid):
    """Four bits, packed two to a uint8. `decode` gives an even number of entries."""

    def values(self) -> np.ndarray:
        """What each code stands for."""
        return np.arange(16, dtype=np.uint8).view(self.dtype).astype(np.float32)

    def encode(self, x: jax.Array) -> jax.Array:
        return packing.pack(self._code(x))

    def decode(self, data: jax.Array) -> jax.Array:
        # Given arithmetic, a GPU holds a float32 moment rather than decode it twice. A CPU does the reverse.
        return lax.platform_dependent(packing.unpack(data), cpu=self._computed, default=self.looked_up)

    def looked_up(self, code: jax.Array) -> jax.Array:
        sharding = jax.typeof(code).sharding if any(explicit_spec(code)) else None
        table = jnp.asarray(self.values())
        return table.at[code].get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding)

    def _code(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _computed(self, code: jax.Array) -> jax.Array:
        raise NotImplementedError


class HalfByteInteger(HalfByte):
    def _code(self, x: jax.Array) -> jax.Array:
        return x.astype(jnp.int32) & 15

    def _computed(self, code: jax.Array) -> jax.Array:
        return ((code ^ 8) - 8).astype(jnp.float32)


class HalfByteFloat(HalfByte):
    def _code(self, x: jax.Array) -> jax.Array:
        return _magnitude_code(x, self) | ((bits_of(x) >> 28) & 8)

    def _computed(self, code: jax.Array) -> jax.Array:
        shift = _FLOAT16.nmant - self.mantissa_bits  # into float16's lowest exponents, subnormals included
        half = (((code << 12) | (code << shift)) & (0x8000 | 7 << shift)).astype(jnp.uint16)
        factor = np.float32(self.smallest_normal / float(_FLOAT16.smallest_normal))
        return lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) * factor


class Logarithmic(HalfByte):
    """Zero, and a geometric series from 1. Its ratio is the root of two, so a new scale moves no value off it."""

    def values(self) -> np.ndarray:
        return np.array([0, *2 ** (np.arange(15) / 2)], np.float32)

    def locate(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The code at or below x, and the fraction of the way from there to the next."""
        mantissa = from_bits(bits_of(x) & ((1 << MANTISSA_BITS) - 1) | constant_bits(1.0))
        is_upper = mantissa >= ROOT_TWO
        code = 2 * ((bits_of(x) - constant_bits(1.0)) >> MANTISSA_BITS) + 1 + is_upper.astype(jnp.int32)
        fraction = jnp.where(is_upper, (mantissa - ROOT_TWO) * (1 / ROOT_TWO), mantissa - 1) * (1 / (ROOT_TWO - 1))
        return jnp.where(x < 1, 0, code), jnp.where(x < 1, x, fraction)

    def _code(self, x: jax.Array) -> jax.Array:
        return self.locate(x)[0]

    def _computed(self, code: jax.Array) -> jax.Array:
        halves = (code << (MANTISSA_BITS - 1)) + constant_bits(0.75)  # 1, 1.5, 2, 3, ...
        values = from_bits(halves - (~code & 1) * (constant_bits(1.5) - constant_bits(ROOT_TWO)))
        return jnp.where(code == 0, 0, values)


def _magnitude_code(x: jax.Array, grid: Grid) -> jax.Array:
    """The exponent and mantissa bits of a value that lies on a grid of floats."""
    magnitude = jnp.abs(x)
    normal = (bits_of(magnitude) - constant_bits(grid.smallest_normal / 2)) >> (MANTISSA_BITS - grid.mantissa_bits)
    subnormal = (magnitude * np.float32(1 / grid.smallest)).astype(jnp.int32)
    return jnp.where(magnitude < grid.smallest_normal, subnormal, normal)


def _floats(name: str, dtype: Any, ceiling: float | None, kind: type[Grid] = Grid, partner: str | None = None) -> Grid:
    info = jnp.finfo(dtype)
    limits = float(info.smallest_normal), float(info.max), ceiling
    return kind(name, np.dtype(dtype), info.bits, info.nmant, *limits, partner)


def _integers(dtype: Any, bits: int, kind: type[Grid] = Grid) -> Grid:
    end = 2.0 ** (bits - 1)
    return kind(f"int{bits}", np.dtype(dtype), bits, bits - 1, end, end - 1, end - 1)


GRIDS = {
    grid.dtype: grid
    for grid in (
        _floats("float32", jnp.float32, None),
        _floats("bfloat16", jnp.bfloat16, None),
        _floats("float16", jnp.float16, 2.0**14),  # two bits of headroom, for a bound that was rounded down
        _floats("e4m3", jnp.float8_e4m3fn, 448.0, ShortFloat16),
        _floats("e5m2", jnp.float8_e5m2, 57344.0, ShortFloat16, partner="e4m3"),
        _floats("e4m3fnuz", jnp.float8_e4m3fnuz, 240.0, SingleZeroFloat8),
        _floats("e5m2fnuz", jnp.float8_e5m2fnuz, 57344.0, SingleZeroFloat8, partner="e4m3fnuz"),
        _floats("e2m1", jnp.float4_e2m1fn, 6.0, HalfByteFloat),
        _integers(jnp.int8, 8),
        _integers(jnp.int4, 4, HalfByteInteger),
        Logarithmic("log4", np.dtype(jnp.uint4), 4, 0, 1.0, 128.0, 128.0),
    )
}
