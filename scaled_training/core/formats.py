"""Number formats, as data."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT32_MAX = np.finfo(np.float32).max

_ALIASES = {"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2}

# The largest |data| that a scale aims for. float16 keeps two bits of headroom, so that a bound which
# rounding has made slightly too small can't overflow. Types with float32's range need no scale.
_CEILINGS: dict[np.dtype, float | None] = {
    np.dtype(jnp.float32): None,
    np.dtype(jnp.bfloat16): None,
    np.dtype(jnp.float16): 2.0**14,
    np.dtype(jnp.float8_e4m3fn): 448.0,
    np.dtype(jnp.float8_e5m2): 57344.0,
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Format:
    """How a tensor is held: the type of its data, and how many entries share a scale.

    Args:
      dtype: float32, bfloat16, float16, float8_e4m3fn (or `"e4m3"`) or float8_e5m2 (or `"e5m2"`).
      block_size: entries per scale, or None for one scale per tensor.
    """

    dtype: np.dtype
    block_size: int | None

    def __init__(self, dtype: Any, block_size: int | None = None) -> None:
        if isinstance(dtype, int | float | np.generic | np.ndarray | jax.Array):  # NumPy would take a number's own type
            raise ValueError(f"`dtype` takes a type, such as jnp.float16, but got {dtype!r}. The scale is measured.")
        try:
            resolved = np.dtype(_ALIASES.get(dtype, dtype))
        except TypeError:
            resolved = None
        if resolved is None or resolved not in _CEILINGS:
            names = ", ".join(known.name for known in _CEILINGS)
            raise ValueError(f"Scaled data can't have the type {dtype!r}. Use one of: {names}.")
        is_count = isinstance(block_size, int | np.integer) and not isinstance(block_size, bool)
        if block_size is not None and not (is_count and block_size >= 1):
            raise ValueError(f"block_size must be a positive integer, or None for one scale; got {block_size!r}.")
        object.__setattr__(self, "dtype", resolved)
        object.__setattr__(self, "block_size", None if block_size is None else int(block_size))

    @classmethod
    def of(cls, format: Any) -> Format:
        """Takes a `Format`, or a dtype for a per-tensor one."""
        return format if isinstance(format, Format) else cls(format)

    @property
    def ceiling(self) -> float | None:
        """The largest magnitude that scaling gives the data; None if the scale is always 1."""
        return _CEILINGS[self.dtype]

    @property
    def bits(self) -> int:
        return self.dtype.itemsize * 8

    @property
    def largest(self) -> float:
        return float(jnp.finfo(self.dtype).max)

    @property
    def smallest(self) -> float:
        """The least positive value. float32's subnormals don't count: hardware flushes them."""
        info = jnp.finfo(self.dtype)
        return float(info.smallest_subnormal if self.ceiling else info.smallest_normal)

    def __str__(self) -> str:
        name = next((alias for alias, dtype in _ALIASES.items() if dtype == self.dtype), self.dtype.name)
        return name if self.block_size is None else f"{name}/{self.block_size}"

    def __repr__(self) -> str:
        blocks = "" if self.block_size is None else f", block_size={self.block_size}"
        return f"Format({self.dtype.name!r}{blocks})"


FLOAT32 = Format(jnp.float32)
BFLOAT16 = Format(jnp.bfloat16)
FLOAT16 = Format(jnp.float16)
E4M3 = Format("e4m3")
E5M2 = Format("e5m2")
