"""The values that one entry can take, as data."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Grid:
    """Zero, and magnitudes up to `largest`.

    Each binade from `smallest_normal` up has `2 ** mantissa_bits` values, and the spacing below it stays the same. So
    integers are a grid that ends below its smallest normal value. A logarithmic grid is a geometric series from 1.

    Attributes:
      ceiling: the largest magnitude that scaling gives the data, or None if the type's range needs no scale.
      is_logarithmic: whether it is that series. Its ratio is the root of two, so a new scale moves no value off it.
    """

    name: str
    dtype: np.dtype
    bits: int
    mantissa_bits: int
    smallest_normal: float
    largest: float
    ceiling: float | None
    is_logarithmic: bool = False

    @property
    def smallest(self) -> float:
        """The least positive value. float32's subnormals don't count: hardware flushes them."""
        return self.smallest_normal * 2.0 ** -(self.mantissa_bits if self.ceiling else 0)

    @property
    def has_nan(self) -> bool:
        return self.bits >= 8 and jnp.issubdtype(self.dtype, jnp.floating)

    def values(self) -> np.ndarray:
        """What each code of a grid of up to 8 bits stands for."""
        codes = np.arange(2**self.bits, dtype=np.uint8)
        values = np.where(codes, 2 ** ((codes - 1.0) / 2), 0) if self.is_logarithmic else codes.view(self.dtype)
        return values.astype(np.float32)


def _floats(name: str, dtype: Any, ceiling: float | None) -> Grid:
    info = jnp.finfo(dtype)
    return Grid(name, np.dtype(dtype), info.bits, info.nmant, float(info.smallest_normal), float(info.max), ceiling)


def _integers(dtype: Any, bits: int) -> Grid:
    end = 2.0 ** (bits - 1)
    return Grid(f"int{bits}", np.dtype(dtype), bits, bits - 1, end, end - 1, end - 1)


def _logarithmic(dtype: Any, bits: int) -> Grid:
    largest = 2.0 ** ((2**bits - 2) / 2)
    return Grid(f"log{bits}", np.dtype(dtype), bits, 0, 1.0, largest, largest, is_logarithmic=True)


GRIDS = {
    grid.dtype: grid
    for grid in (
        _floats("float32", jnp.float32, None),
        _floats("bfloat16", jnp.bfloat16, None),
        _floats("float16", jnp.float16, 2.0**14),  # two bits of headroom, for a bound that was rounded down
        _floats("e4m3", jnp.float8_e4m3fn, 448.0),
        _floats("e5m2", jnp.float8_e5m2, 57344.0),
        _floats("e2m1", jnp.float4_e2m1fn, 6.0),
        _integers(jnp.int8, 8),
        _integers(jnp.int4, 4),
        _logarithmic(jnp.uint4, 4),
    )
}
