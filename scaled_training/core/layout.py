"""What is known about a `ScaledArray` at compile time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .formats import Format
from .numerics.blocks import block_counts
from .policy import Policy


class Layout(NamedTuple):
    """A `ScaledArray`'s static part. With the defaults, the data's own type says how to read it.

    Attributes:
      block_size: as in `Format`.
      named_format: the format, where the data's type and the block size don't tell it.
      padding: 1 if 4-bit data ends in half a byte that is no entry.
      frozen: whether this is a parameter that is never trained.
      origin: the 16-bit type that a parameter was made in.
      policy: the policy that a parameter was stored under. A transform that is given the parameter follows it.
    """

    block_size: Any = None
    named_format: Format | None = None
    padding: int = 0
    frozen: bool = False
    origin: str | None = None
    policy: Policy | None = None

    @classmethod
    def of(cls, format: Format, shape: tuple[int, ...]) -> Layout:
        is_packed = format.bits == 4
        named_format = format if is_packed or not format.signed else None
        padding = shape[-1] % 2 if is_packed else 0
        return cls(format.block_size, named_format, padding)

    def format(self, data: Any) -> Format:
        return self.named_format or Format(data.dtype, self.block_size)

    def shape(self, data: Any) -> tuple[int, ...]:
        if self.named_format is None or self.named_format.bits != 4:
            return tuple(data.shape)
        return (*data.shape[:-1], 2 * data.shape[-1] - self.padding)

    def block_counts(self, data: Any) -> tuple[int, ...]:
        """The shape of the blocks' scales."""
        return block_counts(self.shape(data), self.format(data).block)

    @property
    def has_outer_scale(self) -> bool:
        return self.named_format is not None and self.named_format.scale is not None

    @property
    def has_tensor_scale(self) -> bool:
        """Whether one scale covers the whole tensor, alone or above those of its blocks."""
        return self.block_size is None or self.has_outer_scale

    @property
    def is_parameter(self) -> bool:
        """Whether a train state has stored it."""
        return self.policy is not None

    @property
    def scale_key(self) -> str:
        """The scale's name as a leaf, such as `scale_32_unsigned`. Orbax saves names, but no layout.

        So `st.restore` can read any checkpoint, and Orbax alone refuses a target that would misread one.
        """
        words = ["scale"]
        if self.block_size is not None:
            words.append("x".join(map(str, np.ravel(self.block_size))))
        if self.named_format is not None:
            words.append(self.named_format.grid.name if self.named_format.bits == 4 else "unsigned")
        return "_".join(words)

    def like(self, other: Layout) -> Layout:
        """This layout, for the same parameter as the other."""
        return self._replace(frozen=other.frozen, origin=other.origin, policy=other.policy)


def read_scale_key(key: str) -> tuple[Any, str | None, bool]:
    """What a `Layout.scale_key` says: the block size, the type of 4-bit data, and whether the data is signed."""
    _, *words = key.split("_")
    block = tuple(map(int, words.pop(0).split("x"))) if words and words[0][0].isdigit() else (None,)
    grid = words[0] if words and words != ["unsigned"] else None
    return block[0] if len(block) == 1 else block, grid, words != ["unsigned"]


PLAIN = Layout()
