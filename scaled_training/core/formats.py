"""Number formats, as data."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .grids import GRIDS, Grid

FLOAT32_MAX = np.finfo(np.float32).max

_BY_NAME = {grid.name: dtype for dtype, grid in GRIDS.items()}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Format:
    """How a tensor is held: the values that an entry can take, which entries share a scale, and the scale's type.

    Args:
      dtype: `"float32"`, `"bfloat16"`, `"float16"`, `"e4m3"`, `"e5m2"`, AMD's `"e4m3fnuz"` and `"e5m2fnuz"`,
        `"e2m1"`, `"int8"` or `"int4"`, or JAX's type for one of these; or `"log4"`, for tensors that are never
        negative. The last four are stored in blocks only. Without blocks, `"int8"` is for a policy's operands,
        which have a scale for each row.
      block_size: entries of the last axis for each scale, or `(rows, columns)` of the last two. None is one scale.
      scale: None for powers of two. `"e4m3"` gives each block an E4M3 scale, under a float32 one for the tensor.
      signed: whether entries may be negative. If not, float16 and FP8 use the sign bit to double their exponents.
    """

    dtype: np.dtype
    block_size: int | tuple[int, int] | None
    scale: str | None = None
    signed: bool = True

    def __init__(self, dtype: Any, block_size: Any = None, *, scale: str | None = None, signed: bool = True) -> None:
        grid = _checked_grid(dtype, has_blocks=block_size is not None)
        if scale not in (None, "e4m3") or (scale and (block_size is None or grid.name != "e2m1")):
            raise ValueError(f"`scale` must be None for powers of two, or 'e4m3' for blocks of e2m1; got {scale!r}.")
        can_be_unsigned = not grid.needs_blocks and grid.ceiling is not None
        object.__setattr__(self, "dtype", grid.dtype)
        object.__setattr__(self, "block_size", _checked_block_size(block_size))
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "signed", bool(signed) if can_be_unsigned else not grid.is_logarithmic)

    @classmethod
    def of(cls, format: Any) -> Format:
        """Takes a `Format`, or a dtype for a per-tensor one."""
        return format if isinstance(format, Format) else cls(format)

    @property
    def grid(self) -> Grid:
        return GRIDS[self.dtype]

    @property
    def block(self) -> tuple[int, ...]:
        """A block's shape, over the last axes. It is empty if the tensor has one scale."""
        return (self.block_size,) if isinstance(self.block_size, int) else self.block_size or ()

    @property
    def ceiling(self) -> float | None:
        """The largest magnitude that scaling gives the data; None if the scale is always 1."""
        return self.grid.ceiling

    @property
    def bits(self) -> int:
        return self.grid.bits

    @property
    def largest(self) -> float:
        return self.grid.largest

    @property
    def smallest(self) -> float:
        """The least positive value."""
        return self.grid.smallest / self.underflow_gain

    @property
    def underflow_gain(self) -> float:
        """In an unsigned float, an x below the normal range is held as `-x * underflow_gain`. Otherwise 1."""
        if self.signed or self.grid.needs_blocks:
            return 1.0
        return 2.0 ** math.floor(math.log2(self.largest / self.grid.smallest_normal))

    @property
    def is_integer_rows(self) -> bool:
        """Whether this is int8 without blocks, which only a matmul's operands can be."""
        return not (self.block or self.grid.is_float)

    @property
    def is_rounded_by_product(self) -> bool:
        """Whether each matmul quantizes such an operand for itself, as its scales follow the contraction."""
        return bool(self.block) or self.is_integer_rows

    def check_storable(self) -> None:
        if self.is_integer_rows:
            raise ValueError(_refusal("int8", "needs a block_size to have the type"))

    def for_rank(self, ndim: int) -> Format:
        """The format for a tensor with this many axes. A scalar has no blocks, so its type must do without."""
        if ndim >= len(self.block):
            return self
        if ndim:
            return dataclasses.replace(self, block_size=self.block[-1])
        return Format(jnp.float16 if self.grid.needs_blocks else self.dtype, signed=self.signed)

    def __str__(self) -> str:
        parts = [self.grid.name, "x".join(map(str, self.block)), self.scale]
        return "/".join(filter(None, parts))

    def __repr__(self) -> str:
        options = {
            "block_size": self.block_size,
            "scale": self.scale,
            "signed": None if self.underflow_gain == 1 else False,
        }
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
        return f"Format({self.grid.name if self.grid.needs_blocks else self.dtype.name!r}{given})"


def _checked_grid(dtype: Any, has_blocks: bool) -> Grid:
    if isinstance(dtype, int | float | np.generic | np.ndarray | jax.Array):  # NumPy would take a number's own type
        raise ValueError(f"`dtype` takes a type, such as jnp.float16, but got {dtype!r}. The scale is measured.")
    try:
        grid = GRIDS.get(np.dtype(_BY_NAME.get(dtype, dtype)))
    except TypeError:
        grid = None
    if grid is None or (grid.needs_blocks and not has_blocks and grid.name != "int8"):
        problem = "can't have the type" if grid is None else "needs a block_size to have the type"
        raise ValueError(_refusal(dtype, problem))
    return grid


def _refusal(dtype: Any, problem: str) -> str:
    alone, blocked = (", ".join(g.name for g in GRIDS.values() if g.needs_blocks == kind) for kind in (False, True))
    return f"Scaled data {problem} {dtype!r}. Use one of: {alone}; or with blocks, {blocked}."


def _checked_block_size(block_size: Any) -> int | tuple[int, int] | None:
    if block_size is None:
        return None
    sizes = block_size if isinstance(block_size, tuple | list) and len(block_size) == 2 else (1, block_size)
    if not all(isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= 1 for size in sizes):
        raise ValueError(
            f"block_size must be a positive integer, a pair of them, or None for one scale; got {block_size!r}."
        )
    rows, columns = map(int, sizes)
    return columns if rows == 1 else (rows, columns)


FLOAT32 = Format(jnp.float32)
BFLOAT16 = Format(jnp.bfloat16)
FLOAT16 = Format(jnp.float16)
E4M3 = Format("e4m3")
E5M2 = Format("e5m2")
INT8 = Format("int8")
