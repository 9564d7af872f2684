"""Interval arithmetic on NumPy arrays, for the primitives whose growth the registry knows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..program import Step
from ..registry import Trait


class Interval(NamedTuple):
    """A boolean is an interval within 0 and 1."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def point(cls, value: float) -> Interval:
        return cls(np.array(value, float), np.array(value, float))

    @classmethod
    def around(cls, values: Sequence[np.ndarray]) -> Interval:
        """The least interval that holds the values. Where one is undefined, that is the whole line."""
        stacked = np.stack(np.broadcast_arrays(*values)).astype(float)
        is_undefined = np.isnan(stacked).any(0)
        return cls(np.where(is_undefined, -np.inf, stacked.min(0)), np.where(is_undefined, np.inf, stacked.max(0)))

    @property
    def largest_magnitude(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    @property
    def least_magnitude(self) -> np.ndarray:
        return np.maximum(np.maximum(self.low, -self.high), 0)

    @property
    def nearest_zero(self) -> np.ndarray:
        return np.clip(0, self.low, self.high)


def has_rule(step: Step) -> bool:
    if len(step.outputs) != 1 or not (step.result.has_type(jnp.floating) or step.result.has_type(jnp.bool_)):
        return False
    if step.has(Trait.CHOOSES):
        return step.inputs[0].has_type(jnp.bool_)
    return step.facts.function is not None or step.has(Trait.POWER) or is_identity(step)


def is_identity(step: Step) -> bool:
    """Whether each entry stays where it is, but for rounding. A single number may be broadcast."""
    if not step.is_move or len(step.inputs) != 1 or step.has(Trait.SLICES):
        return False
    if step.has(Trait.CASTS):
        return step.result.has_type(jnp.floating)
    return step.inputs[0].size == 1 or not step.has(Trait.RESHAPES)


def multiply(a: Interval, b: Interval) -> Interval:
    with np.errstate(all="ignore"):
        return Interval.around([x * y for x in a for y in b])


def apply(step: Step, operands: Sequence[Interval]) -> Interval:
    """The range of the step's result."""
    if is_identity(step):
        return operands[0]
    if step.has(Trait.CHOOSES):
        return _chosen(*operands)
    if step.has(Trait.EQUALS):
        return _compared(step, *operands)
    with np.errstate(all="ignore"):
        if step.has(Trait.DIVIDES):
            return multiply(operands[0], _power(operands[1], -1))
        if step.has(Trait.POWER):
            return _power(operands[0], step.params["y"])
        function = step.facts.function
        assert function is not None
        if len(operands) == 1:  # monotone on either side of zero
            return Interval.around([function(x) for x in (*operands[0], operands[0].nearest_zero)])
        corners: list[tuple[np.ndarray, ...]] = [()]
        for operand in operands:
            corners = [(*corner, end) for corner in corners for end in operand]
        return Interval.around([function(*corner) for corner in corners])


def _power(x: Interval, exponent: int) -> Interval:
    nearest_zero = np.where((exponent < 0) & (x.nearest_zero == 0), np.nan, x.nearest_zero)
    return Interval.around([each ** float(exponent) for each in (*x, nearest_zero)])


def _chosen(predicate: Interval, if_false: Interval, if_true: Interval) -> Interval:
    first = [np.where(predicate.low > 0, true, false) for true, false in zip(if_true, if_false, strict=True)]
    second = [np.where(predicate.high > 0, true, false) for true, false in zip(if_true, if_false, strict=True)]
    return Interval.around(first + second)


def _compared(step: Step, a: Interval, b: Interval) -> Interval:
    """Of a test for equality. A value equals itself, as a NaN's row is lost under any scale."""
    function = step.facts.function
    assert function is not None
    if step.inputs[0] is step.inputs[1]:
        return Interval.point(function(0, 0))
    may_be_equal = (a.low <= b.high) & (b.low <= a.high)
    return Interval.around([np.asarray(function(0, 1)), function(1, may_be_equal)])
