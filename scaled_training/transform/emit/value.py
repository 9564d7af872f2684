"""`Value`: an array of the user's program, as it is held."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ...core import scaling
from ...core.formats import Format
from ...core.scaled_array import ScaledArray, is_scaled


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=("data", "scales", "exact"), meta_fields=("block_size",)
)
@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """
    Attributes:
      scales: None if `data` is the array itself. Otherwise the array is float32: `data` times each of these. A product
        has two, because their product can leave float32's range where its own values don't.
      exact: for `report`, what a rounded operand was before.
    """

    data: Any
    scales: tuple[Any, ...] | None = None
    block_size: int | None = None
    exact: Any = None

    @classmethod
    def of(cls, x: Any) -> Value:
        return cls(x.data, (x.scale,), x.block_size) if is_scaled(x) else cls(x)

    @property
    def wide(self) -> Any:
        """The array that the user's program has here."""
        if self.scales is None:
            return self.data
        if len(self.scales) == 1:
            return scaling.widen(self.data, self.scales[0], self.block_size)
        return scaling.widen_product(self.data, self.scales)

    @property
    def has_scalar_scales(self) -> bool:
        return self.scales is not None and not any(scale.ndim for scale in self.scales)

    def holding(self, data: Any) -> Value:
        return Value(data, self.scales, self.block_size)

    def stored_as(self, format: Format) -> ScaledArray | None:
        """The value as a `ScaledArray`, if it is held in that format."""
        if self.scales is None or len(self.scales) != 1 or Format(self.data.dtype, self.block_size) != format:
            return None
        return ScaledArray(self.data, self.scales[0], self.block_size)

    @property
    def float32(self) -> jax.Array:
        return jnp.asarray(self.wide, jnp.float32)
