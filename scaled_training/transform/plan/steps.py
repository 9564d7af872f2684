"""The types of step in a plan. `emit` has one rule for each."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

from ...core.formats import FLOAT32, Format
from ..program import Node, Step
from ..registry import Facts, Family, Trait


@dataclasses.dataclass(frozen=True)
class Operand:
    """How a matmul's factor is quantized. One scale spans its `row_axes`, or if they are None, the whole tensor."""

    format: Format
    row_axes: tuple[int, ...] | None = None
    is_stochastic: bool = False
    is_bounded: bool = False  # whether its scales come from a bound, with no pass that measures it


@dataclasses.dataclass(eq=False, kw_only=True)
class Product(Step):
    """A matmul or a convolution.

    Attributes:
      result_format: the type that it writes. The result's scale is the product of the operands'.
      reason: why it has these formats, in words.
      is_exact: whether a float32 matmul must use all of float32's bits, as accelerators don't by default.
      is_optimizers: whether it comes after the gradient, and runs as written.
      is_for_speed: whether its policy is `auto`, which recomputes nothing that would take a kernel of its own.
      gives_scores: whether it multiplies two activations for a softmax, as attention does.
      gives_weight_gradient: whether its result waits for the optimizer.
      early_operand: the one that is likely to be ready long before the other.
      aligned_operand: the one whose data takes over any scales that vary along the contraction.
      balances: whether an integer matmul first shares each term's size between its operands.
      hadamard_size: if not 0, how many terms are mixed before they are quantized.
    """

    operands: tuple[Operand, Operand]
    result_format: Format
    reason: str
    is_exact: bool
    is_optimizers: bool
    is_for_speed: bool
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
    def is_quantized(self) -> bool:
        return self.formats[0] != FLOAT32


@dataclasses.dataclass(eq=False, kw_only=True)
class Measure(Step):
    """From a tensor to the scale that fits it into a format, or to one for each row along `row_axes`."""

    format: Format
    row_axes: tuple[int, ...] | None


@dataclasses.dataclass(eq=False, kw_only=True)
class Norms(Step):
    """From a tensor and its quantized copy to its largest L2 norm along `axes`, for each index of the `kept` axes."""

    format: Format
    axes: tuple[int, ...]
    kept: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """`function(*operands)`, on small arrays."""

    function: Callable[..., Any]
    operands: tuple[Formula | Node | float, ...]

    @functools.cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Those that it reads, each once."""
        nested = (x.nodes if isinstance(x, Formula) else [x] for x in self.operands)
        return tuple(dict.fromkeys(x for each in nested for x in each if isinstance(x, Node)))


@dataclasses.dataclass(eq=False, kw_only=True)
class Bound(Step):
    """From its formula's nodes to a scale for each row of a tensor, which it doesn't read."""

    format: Format
    formula: Formula


class Purpose(enum.Enum):
    OPERAND = enum.auto()  # a matmul reads it
    ACTIVATION = enum.auto()  # it is written to device memory


@dataclasses.dataclass(eq=False, kw_only=True)
class Quantize(Step):
    """From a tensor, and its scale if the format has one, to quantized data.

    Attributes:
      is_bounded: whether its scale comes from a `Bound`, and not from a `Measure`.
      repeats: in a recomputation, what the forward pass quantized. The tensor may then exceed what was measured.
    """

    format: Format
    purpose: Purpose
    is_bounded: bool = False
    repeats: Node | None = None


class Descale(Step):
    """From a matmul's data and scales to the 16-bit array that the user's program has there."""

    @property
    def facts(self) -> Facts:
        return Facts(Family.ARITHMETIC, Trait.CASTS, keeps_values_if=lambda params, dtype: False)


@dataclasses.dataclass(eq=False, kw_only=True)
class ZeroUnused(Step):
    """From a ragged matmul's factor and its group sizes to the factor with zeros past the last group."""

    axis: int

    @property
    def facts(self) -> Facts:
        return Facts(Family.SELECTS)


class Upcast(Step):
    """The user's cast from bfloat16 to float32. The data stays as it is, so a scan stacks half the bytes."""


class Keep(Step):
    """The same values, behind a barrier: what is computed from them can't be shared with the forward pass."""


class Move(Step):
    """Runs on quantized data, and keeps its scale."""


class Transfer(Step):
    """Puts an array in another memory as it is held, with its scales."""


@dataclasses.dataclass(eq=False, kw_only=True)
class Store(Step):
    """The optimizer's store. `format` is that of the value which it replaces, or None if that is plain."""

    format: Format | None


@dataclasses.dataclass(eq=False, kw_only=True)
class Send(Step):
    """A collective that sends 16-bit data."""

    format: Format


@dataclasses.dataclass(eq=False, kw_only=True)
class Custom(Step):
    """Runs a rule from `register_rule`. An operand that has a format is given to it as a `ScaledArray`."""

    formats: list[Format | None]


class WithoutRule(Step):
    """Runs as written, and is reported."""
