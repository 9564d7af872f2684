"""What the readers of each value demand of it, within one part of a program."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from ..flow import Carry, Flow, is_linear, through_moves
from ..program import Node, Step
from ..registry import Family, Trait
from .layers import Layers
from .needs import Needs


class Demands:
    """
    Attributes:
      needs: why each matmul needs more bits.
      returned: values that leave the function, after moves at most.
      fragile: values whose small entries, or small differences, decide a result. They are saved in float32.
      exact: those, and the values in which small changes must add up: a loop's carry, and what is fed back.
      streams: residual streams: the sums of a branch and its skip connection, as in `x + mlp(x)`.
      plain_sums: sums with a plain array or a constant in them. That may be a mask or an offset, of any size.
    """

    def __init__(
        self,
        flow: Flow,
        gradients: set[Node],
        layers: Layers,
        ours: set[Node],
        returned: Sequence[Node],
        fed_back: Sequence[Node],
    ) -> None:
        """`ours` are the values that come from a parameter or a matmul."""
        self._flow, self._gradients = flow, gradients
        self.needs = Needs(flow, gradients, layers)
        self.returned = flow.upstream(returned, _is_float_move)
        sensitive = [node for step in flow.steps for node in _sensitive_operands(step) if self._counts(step, node)]
        self.fragile = self._entry_by_entry(sensitive) | self.needs.amplified
        carries = [step.fed_back for step in flow.steps if isinstance(step, Carry)]
        self.exact = self.fragile | self._entry_by_entry([*fed_back, *carries])
        self.streams = _find_streams(flow, gradients)
        self.plain_sums = _find_plain_sums(flow, ours)

    def _counts(self, step: Step, operand: Node) -> bool:
        """What an optimizer does with a gradient is its own affair."""
        return step.place.is_backward or operand not in self._gradients

    def _entry_by_entry(self, seeds: Iterable[Node]) -> set[Node]:
        """The values whose rounding errors reach the seeds without being averaged."""
        return self._flow.upstream(seeds, lambda step, x: self._counts(step, x) and not _averages(step, x))


def _is_float_move(step: Step, operand: Node) -> bool:
    return step.is_move and operand.has_type(jnp.floating)


def _averages(step: Step, operand: Node) -> bool:
    return step.is_product or (step.family is Family.REDUCES and operand is step.inputs[-1])


def _sensitive_operands(step: Step) -> list[Node]:
    """The operands in which a small entry, or a small difference, can decide the result."""
    if step.has(Trait.DIVIDES):
        return step.inputs[1:]
    if step.has(Trait.CASTS):
        return [] if step.result.has_type(jnp.inexact) else step.inputs
    if step.family is Family.COMPARES:
        compares_two_values = len(step.inputs) == 2 and not any(node.is_literal for node in step.inputs)
        return step.inputs if compares_two_values else []
    is_steep = step.has(Trait.ROOT) or (step.has(Trait.POWER) and step.params["y"] < 0)
    is_unanalysed = step.family in (Family.WIDE, None)
    return step.inputs if is_steep or is_unanalysed or step.family is Family.SENSITIVE else []


def _find_streams(flow: Flow, gradients: set[Node]) -> set[Node]:
    depth: dict[Node, int] = {}  # how many matmuls lie behind a value, in its own pass
    streams: set[Node] = set()
    partial_sums: set[Node] = set()  # in a chain of sums, only the last counts
    for step in flow.steps:
        same_pass = [node for node in step.inputs if node in gradients or not step.place.is_backward]
        depths = {depth.get(node, 0) for node in same_pass}
        depth.update(dict.fromkeys(step.outputs, max(depths, default=0) + step.is_product))
        if not step.has(Trait.ADDS) or step.inputs[0].shape != step.inputs[1].shape:
            continue
        if len(depths) == 2 or not partial_sums.isdisjoint(step.inputs):
            readers = flow.readers[step.result]
            goes_on = len(readers) == 1 and readers[0].has(Trait.ADDS)
            (partial_sums if goes_on else streams).add(step.result)
    return streams


def _find_plain_sums(flow: Flow, ours: set[Node]) -> set[Node]:
    terms = {node for step in flow.steps if step.has(Trait.ADDS | Trait.CHOOSES) for node in step.inputs}
    literal_zeros = [node for step in flow.steps for node in step.inputs if node.is_zero]
    plain_terms = terms - ours - flow.downstream(literal_zeros, through_moves)
    return flow.downstream(plain_terms, lambda step, x: is_linear(step, x) and not isinstance(step, Carry))
