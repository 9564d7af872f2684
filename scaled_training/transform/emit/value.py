"""A node's value while a program is emitted: its data, and its scales."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ...core.formats import Format
from ...core.layout import PLAIN, Layout
from ...core.numerics import scaling
from ...core.scaled_array import ScaledArray, is_scaled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """`data` times each of `scales`. A matmul's result has two, as their product can leave float32's range.

    Attributes:
      scales: None if `data` is the array itself. Otherwise the array is float32.
      exact: for `report`, what a quantized operand was before.
    """

    data: Any
    scales: tuple[Any, ...] | None = None
    layout: Layout = dataclasses.field(default=PLAIN, metadata={"static": True})
    exact: Any = None

    @classmethod
    def of(cls, x: Any) -> Value:
        if not is_scaled(x):
            return cls(x)
        data, *scales = x.parts().values()
        return cls(data, tuple(scales), x.layout)

    @property
    def wide(self) -> Any:
        """The array that the user's program has here."""
        if self.scales is None:
            return self.data
        return scaling.dequantize(self.data, *self.scales, layout=self.layout)

    @property
    def float32(self) -> jax.Array:
        return jnp.asarray(self.wide, jnp.float32)

    @property
    def unrounded(self) -> jax.Array:
        return self.float32 if self.exact is None else self.exact

    @property
    def has_scalar_scales(self) -> bool:
        if self.scales is None or self.layout.named_format:
            return False
        return not any(scale.ndim for scale in self.scales)

    def holding(self, data: Any) -> Value:
        return Value(data, self.scales, self.layout)

    def stored_as(self, format: Format) -> ScaledArray | None:
        """The value as a `ScaledArray`, if it has the parts of one in that format."""
        if self.scales is None or len(self.scales) != 1 + self.layout.has_outer_scale:
            return None
        return ScaledArray.of(self.layout, self.data, *self.scales) if self.layout.format(self.data) == format else None
