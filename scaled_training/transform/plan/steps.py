"""The types of step in a plan. `emit` has one rule for each."""

import dataclasses
import enum

from ...core.formats import FLOAT32, Format
from ..program import Node, Step


@dataclasses.dataclass(frozen=True)
class Operand:
    """How a product's factor is rounded. One scale spans its `row_axes`, or if they are None, the whole tensor."""

    format: Format
    row_axes: tuple[int, ...] | None = None
    is_stochastic: bool = False


@dataclasses.dataclass(eq=False, kw_only=True)
class Product(Step):
    """A matmul or a convolution.

    Attributes:
      result_format: the type that it writes. The result's scale is the product of the operands'.
      reason: why it has these formats, in words.
      is_exact: whether a float32 product must use all of float32's bits, as accelerators don't by default.
      gives_scores: whether it multiplies two activations for a softmax, as attention does.
      gives_weight_gradient: whether its result waits for the optimizer.
      early_operand: the one that is likely to be ready long before the other.
      aligned_operand: the one whose data takes over any scales that vary along the contraction.
      balances: whether an integer product first shares each term's size between its operands.
      hadamard_size: if not 0, how many terms are mixed before they are rounded.
    """

    operands: tuple[Operand, Operand]
    result_format: Format
    reason: str
    is_exact: bool
    gives_scores: bool
    gives_weight_gradient: bool
    early_operand: int
    aligned_operand: int
    balances: bool
    hadamard_size: int

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.operands[0].format, self.operands[1].format

    @property
    def is_narrow(self) -> bool:
        return self.formats[0] != FLOAT32


@dataclasses.dataclass(eq=False, kw_only=True)
class Measure(Step):
    """From a tensor to the scale that fits it into a format, or to one for each row along `row_axes`."""

    format: Format
    row_axes: tuple[int, ...] | None


class Purpose(enum.Enum):
    OPERAND = enum.auto()  # a product reads it
    ACTIVATION = enum.auto()  # it crosses memory


@dataclasses.dataclass(eq=False, kw_only=True)
class Round(Step):
    """From a tensor, and its scale if the format has one, to narrow data.

    Attributes:
      repeats: in a recomputation, what the forward pass rounded. The tensor may then exceed what was measured.
    """

    format: Format
    purpose: Purpose
    repeats: Node | None = None


class Keep(Step):
    """The same values, behind a barrier: what is computed from them can't be shared with the forward pass."""


class Move(Step):
    """Runs on narrow data, and keeps its scale."""


class Transfer(Step):
    """Puts an array in another memory as it is held, with its scales."""


@dataclasses.dataclass(eq=False, kw_only=True)
class Store(Step):
    """The optimizer's store. `format` is that of the value which it replaces, or None if that is plain."""

    format: Format | None


@dataclasses.dataclass(eq=False, kw_only=True)
class Send(Step):
    """A collective that sends narrow data."""

    format: Format


@dataclasses.dataclass(eq=False, kw_only=True)
class Custom(Step):
    """Runs a rule from `register_rule`. An operand that has a format is given to it as a `ScaledArray`."""

    formats: list[Format | None]


class WithoutRule(Step):
    """Runs as written, and is reported."""
