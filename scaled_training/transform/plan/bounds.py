"""Proves a bound on each row of a tensor, so that the kernel that makes it can quantize it, with no measuring pass.

By Cauchy-Schwarz, no entry of `x @ w` exceeds the norm of x's row times the largest norm of w's columns. We carry that
bound through what follows the matmul. It depends on its own row alone, and needs no state.

A bound is loose, and spends range. So it may set a scale only where the format's floor stays well below the noise that
the tensor already has. `_admits` is that rule: one matmul's bound fits E4M3, and two and a gate fit E5M2.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import primitives

from ...core.formats import Format
from ...core.numerics import bounding
from ..label import Labels
from ..program import Node, Step
from ..registry import Trait
from . import intervals
from .curves import Curves
from .steps import Formula, ZeroUnused

# The range that each part of a bound spends, in powers of two. A matmul's covers the root of its contraction, columns
# of uneven size, and room below its noise. A gate, or a gain for each feature, may be mostly far below its maximum.
_MATMUL_BINADES, _GATE_BINADES = 13, 5
LONGEST_CONTRACTION = 1 << 16
_DEEPEST = 40  # steps between a tensor and the matmuls behind it, which also limits how many bounds are added up


def _admits(format: Format, binades: int) -> bool:
    """An integer has no range to spare. A bound with no matmul in it knows nothing of the row's size."""
    return format.grid.is_float and _MATMUL_BINADES <= binades <= math.log2(format.largest / format.smallest)


@dataclasses.dataclass(frozen=True)
class _Limit:
    """At least each row's largest entry, as an array that broadcasts against the rows' axes."""

    formula: Formula | float
    binades: int = 0


class Bounds:
    """Follows a plan as it is written. A tensor's rows are indexed by its first `rank` axes."""

    def __init__(self, labels: Labels) -> None:
        self._weights = labels.weights
        self._makers: dict[Node, Step] = {}
        self._curves = Curves(self._makers, labels.gradients)
        self._matmuls: dict[tuple[Node, int], _Limit] = {}
        self._limits: dict[tuple[Node, int, int], _Limit | None] = {}
        self._depth = 0

    def add_step(self, step: Step) -> None:
        self._makers.update(dict.fromkeys(step.outputs, step))

    def add_matmul(self, result: Node, row_norms: Node, column_norms: Node) -> None:
        formula = Formula(bounding.of_matmul, (row_norms, column_norms))
        self._matmuls[result, len(row_norms.shape)] = _Limit(formula, _MATMUL_BINADES)

    def formula(self, node: Node, format: Format, row_axes: tuple[int, ...]) -> Formula | None:
        """A bound on the magnitudes in each row, if there is one that is tight enough for the format."""
        rank = len(node.shape) - len(row_axes)
        if format.bits != 8 or sorted(row_axes) != list(range(rank, len(node.shape))):
            return None
        limit = self._magnitude(node, rank)
        if limit is None or isinstance(limit.formula, float) or not _admits(format, limit.binades):
            return None
        return limit.formula

    def _magnitude(self, node: Node, rank: int) -> _Limit | None:
        return _larger([self._limit(node, rank, sign) for sign in (1, -1)])

    def _limit(self, node: Node, rank: int, sign: int) -> _Limit | None:
        """Of `sign * node`. With the sign, a mask of -1e9 before a ReLU costs nothing."""
        key = node, rank, sign
        if key not in self._limits and self._depth < _DEEPEST:
            self._depth += 1
            self._limits[key] = self._matmuls.get((node, rank)) or self._derive(*key)
            self._depth -= 1
        return self._limits.get(key)

    def _derive(self, node: Node, rank: int, sign: int) -> _Limit | None:
        curve, step = self._curves(node), self._makers.get(node)
        if curve.argument is None and curve.gradient is None:
            return _Limit(float(curve.values.high if sign > 0 else -curve.values.low))
        if step is None:
            return None
        if node in (curve.argument, curve.gradient) or step.is_move:
            return self._of_step(step, node, rank, sign)
        if sign < 0:  # A curve's limit is that of its magnitude.
            return self._limit(node, rank, 1)
        return self._of_curve(node, rank) or _larger([self._of_step(step, node, rank, each) for each in (1, -1)])

    def _of_curve(self, node: Node, rank: int) -> _Limit | None:
        curve, limit = self._curves(node), None
        if (ceiling := curve.ceiling()) is not None:
            limit = _Limit(ceiling, 0 if curve.is_constant else _GATE_BINADES)
        elif curve.argument is not None and (envelopes := curve.envelopes()):
            lines = [functools.partial(bounding.of_line, **dataclasses.asdict(each)) for each in envelopes]
            sides = [self._limit(curve.argument, rank, sign) for sign in (1, -1)]
            limit = _larger([_combined(line, [side]) for line, side in zip(lines, sides, strict=True)])
        return limit if curve.gradient is None else _times(limit, self._magnitude(curve.gradient, rank))

    def _of_step(self, step: Step, node: Node, rank: int, sign: int) -> _Limit | None:
        def term(x: Node, sign: int = sign) -> _Limit | None:
            return _of_values(x, rank, sign) if self._is_small(x, node) else self._limit(x, rank, sign)

        def factor(x: Node) -> _Limit | None:
            limit = _larger([term(x, 1), term(x, -1)])
            is_gain = self._is_small(x, node) and math.prod(x.shape[rank:]) > 1
            return dataclasses.replace(limit, binades=_GATE_BINADES) if limit and is_gain else limit

        if step.has(Trait.ADDS):
            left, right = step.inputs
            return _combined(jnp.add, [term(left), term(right, -sign if step.has(Trait.SUBTRACTS) else sign)])
        if step.has(Trait.MULTIPLIES):
            return _times(*map(factor, step.inputs))
        if step.has(Trait.DIVIDES) and math.prod(step.inputs[1].shape[rank:]) == 1:
            reciprocal = Formula(functools.partial(bounding.of_reciprocal, rank=rank), (step.inputs[1],))
            return _times(factor(step.inputs[0]), _Limit(reciprocal))
        if step.has(Trait.CHOOSES):
            return _larger(list(map(term, step.inputs[1:])))
        if isinstance(step, ZeroUnused):
            return self._magnitude(step.inputs[0], rank)
        if intervals.is_identity(step):
            return self._limit(step.inputs[0], rank, sign)
        if step.has(Trait.RESHAPES):
            return self._of_reshape(step, rank, sign)
        if _keeps_rows(step, node, rank):
            return _larger([self._limit(x, rank, sign) for x in step.inputs])
        return None

    def _is_small(self, operand: Node, result: Node) -> bool:
        """A bias, a gain or a row's statistic costs little to measure."""
        return not operand.is_literal and (operand.size < result.size or operand in self._weights)

    def _of_reshape(self, step: Step, rank: int, sign: int) -> _Limit | None:
        source, node = step.inputs[0], step.result
        rows = node.shape[:rank]
        if step.origin.primitive is not primitives.reshape_p or step.params["dimensions"] is not None:
            return None
        if source.shape[:rank] == rows:
            return self._limit(source, rank, sign)
        row_counts = [math.prod(source.shape[:count]) for count in range(len(source.shape))]
        if math.prod(rows) not in row_counts or any(node.aval.sharding.spec) or any(source.aval.sharding.spec):
            return None
        own_rank = row_counts.index(math.prod(rows))
        reshaped = functools.partial(bounding.reshaped, before=source.shape[:own_rank], after=rows)
        return _combined(reshaped, [self._limit(source, own_rank, sign)])


def _keeps_rows(step: Step, result: Node, rank: int) -> bool:
    """Whether it only splits or joins features, as around a fused gate and up projection."""
    primitive = step.origin.primitive
    if primitive is primitives.pad_p and any(map(any, step.params["padding_config"][:rank])):
        return False
    is_cut = step.has(Trait.SLICES) and len(step.inputs) == 1
    if not (is_cut or primitive in (primitives.concatenate_p, primitives.pad_p)):
        return False
    source = step.inputs[0]
    return len(source.shape) == len(result.shape) and source.shape[:rank] == result.shape[:rank]


def _of_values(node: Node, rank: int, sign: int) -> _Limit:
    return _Limit(Formula(functools.partial(bounding.of_values, rank=rank, sign=sign), (node,)))


def _combined(
    function: Callable[..., Any], limits: Sequence[_Limit | None], spent: Callable[[list[int]], int] = max
) -> _Limit | None:
    known = [limit for limit in limits if limit is not None]
    if len(known) < len(limits):
        return None
    return _Limit(Formula(function, tuple(limit.formula for limit in known)), spent([x.binades for x in known]))


def _larger(limits: Sequence[_Limit | None]) -> _Limit | None:
    distinct = list(dict.fromkeys(limits))
    return distinct[0] if len(distinct) == 1 else _combined(bounding.larger, distinct)


def _times(*limits: _Limit | None) -> _Limit | None:
    return _combined(jnp.multiply, limits, sum)
