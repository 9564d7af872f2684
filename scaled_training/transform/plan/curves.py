"""Works out how large an activation function can get, from its primitives. No function is known by name.

A chain of entrywise steps on one tensor is a function of one number. We evaluate it in interval arithmetic, on cells
that cover all of float32's range, so what we find holds for every input. JAX writes the function's derivative as
another such chain, times the incoming gradient.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from ..program import Node, Step
from ..registry import Trait
from . import intervals
from .intervals import Interval

_EDGES = np.concatenate([[0], 2.0 ** np.arange(-126, 128.1, 0.25)])
# The first row of cells runs from zero upwards, and the second downwards.
_CELLS = Interval(np.stack([_EDGES[:-1], -_EDGES[1:]]), np.stack([_EDGES[1:], -_EDGES[:-1]]))
_ONE = Interval.point(1)
_MOST_SLACK = 4  # how far an envelope may lie above the function's true maximum, at any size of input


@dataclasses.dataclass(frozen=True)
class Envelope:
    """`|f(x)| <= min(limit, offset + slope * |x|)`, for x of one sign."""

    limit: float
    offset: float
    slope: float


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """A tensor that is `f(argument) * gradient`, entry by entry. Either node may be absent.

    Attributes:
      values: the range of f on each cell.
    """

    argument: Node | None
    gradient: Node | None
    values: Interval

    @functools.cached_property
    def _largest(self) -> np.ndarray:
        return np.broadcast_to(self.values.largest_magnitude, _CELLS.low.shape)

    @functools.cached_property
    def _reached(self) -> np.ndarray:
        """A magnitude that f is sure to reach, on inputs up to each cell's size. The cell at zero is left out."""
        least = np.broadcast_to(self.values.least_magnitude, _CELLS.low.shape)
        return np.maximum.accumulate(least.max(0)[1:])

    @property
    def is_constant(self) -> bool:
        """A mask counts as constant: it leaves an entry whole, or makes it zero."""
        return self.argument is None

    def ceiling(self) -> float | None:
        """The maximum of a gate: a function that is bounded, and is already near its bound around zero."""
        limit = float(self._largest.max())
        return limit if self.is_constant or limit <= _MOST_SLACK * self._reached[0] else None

    def envelopes(self) -> list[Envelope] | None:
        """For positive inputs, then negative ones. None if no line follows the function, as for a square."""
        offsets, sizes = self._largest[:, :1], _EDGES[1:-1]
        with np.errstate(all="ignore"):
            slopes = np.maximum((self._largest[:, 1:] - offsets) / sizes, 0).max(1, keepdims=True)
            limits = self._largest.max(1, keepdims=True)
            lines = np.minimum(limits, offsets + slopes * sizes).max(0)
        if not np.all(lines <= _MOST_SLACK * self._reached):
            return None
        return [Envelope(*side) for side in np.hstack([limits, offsets, slopes]).tolist()]


class Curves:
    """Called on a node, it gives the longest curve that ends there. `makers` may grow between calls."""

    def __init__(self, makers: Mapping[Node, Step], gradients: Collection[Node]) -> None:
        self._makers, self._gradients = makers, gradients
        self._curves: dict[Node, Curve] = {}

    def __call__(self, node: Node) -> Curve:
        pending = [node]  # a stack of our own, as a chain may be longer than Python's
        while pending:
            unknown = [x for x in self._operands(pending[-1]) if x not in self._curves]
            pending += unknown
            if not unknown and (last := pending.pop()) not in self._curves:
                self._curves[last] = self._extended(last) or self._start(last)
        return self._curves[node]

    def _operands(self, node: Node) -> list[Node]:
        step = self._makers.get(node)
        return step.inputs if step is not None and intervals.has_rule(step) else []

    def _start(self, node: Node) -> Curve:
        if isinstance(node.literal, int | float):
            return Curve(None, None, Interval.point(node.literal))
        if node.has_type(jnp.bool_):
            return Curve(None, None, Interval(np.zeros(()), np.ones(())))
        return Curve(None, node, _ONE) if node in self._gradients else Curve(node, None, _CELLS)

    def _extended(self, node: Node) -> Curve | None:
        if not self._operands(node):
            return None
        step = self._makers[node]
        operands = [self._curves[x] for x in step.inputs]
        if step.has(Trait.ADDS) and (factored := self._factored(step)):
            return factored
        if len(_arguments(operands)) > 1:  # a gradient that has passed one function starts afresh at the next
            operands = [self._start(x) if x in self._gradients else self._curves[x] for x in step.inputs]
        arguments, gradients = _arguments(operands), {x.gradient for x in operands} - {None}
        if len(arguments) > 1 or len(gradients) > 1 or (gradients and not _is_linear(step, operands)):
            return None
        if any(x.shape != node.shape for x in arguments | gradients if x is not None):
            return None
        values = intervals.apply(step, [x.values for x in operands])
        if gradients and not arguments and values.low != values.high:  # and so does one that has passed a mask
            return None
        return Curve(next(iter(arguments), None), next(iter(gradients), None), values)

    def _factored(self, addition: Step) -> Curve | None:
        """`g + g * t` as `g * (1 + t)`. JAX differentiates tanh so, and the intervals of two terms never cancel."""
        term, multiple = addition.inputs
        product = self._makers.get(multiple)
        if product is None or not product.has(Trait.MULTIPLIES) or product.inputs[0] is not term:
            return None
        whole, factor = self._curves[multiple], self._curves[product.inputs[1]]
        first = self._curves[term]
        if whole.gradient is None or whole.gradient is not first.gradient or term.shape != multiple.shape:
            return None
        values = intervals.multiply(first.values, intervals.apply(addition, [_ONE, factor.values]))
        return dataclasses.replace(whole, values=values)


def _arguments(curves: list[Curve]) -> set[Node | None]:
    return {curve.argument for curve in curves} - {None}


def _is_linear(step: Step, operands: list[Curve]) -> bool:
    """Whether the step's result is still a multiple of the gradient that some of its operands are multiples of."""
    has_gradient = [x.gradient is not None for x in operands]
    if step.has(Trait.MULTIPLIES):
        return sum(has_gradient) == 1
    if step.has(Trait.DIVIDES):
        return has_gradient == [True, False]
    if step.has(Trait.ADDS | Trait.CHOOSES):
        terms = operands[1:] if step.has(Trait.CHOOSES) else operands
        return all(x.gradient is not None or not x.values.largest_magnitude.any() for x in terms)
    return step.is_move or step.has(Trait.NEGATES)
