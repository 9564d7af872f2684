"""A program and all its sub-programs as one graph, so that a label crosses loops, branches and checkpoints."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp

from .program import Call, Cond, Node, Program, Scan, Step, While
from .registry import Facts, Family, Trait

# Whether a label passes between a step's results and one of its operands.
Passes = Callable[[Step, Node], bool]

_MOVES = Facts(Family.MOVES)
_SLICES = Facts(Family.MOVES, Trait.SLICES)


@dataclasses.dataclass(eq=False, kw_only=True)
class Link(Step):
    """A value's way into or out of a sub-program. Its result is one of its inputs, and `controls` decide which."""

    controls: tuple[Node, ...] = ()

    @property
    def facts(self) -> Facts:
        return _MOVES


class Slice(Link):
    """A scan takes a slice, or stacks one."""

    @property
    def facts(self) -> Facts:
        return _SLICES


class Carry(Link):
    """A loop's initial value, or what its last iteration gave."""

    @property
    def fed_back(self) -> Node:
        return self.inputs[1]


def always(step: Step, operand: Node) -> bool:
    return True


def through_moves(step: Step, operand: Node) -> bool:
    return step.is_move


def is_entrywise(step: Step, operand: Node) -> bool:
    """Whether no entries of the operand are merged on their way to the results."""
    if step.is_product or isinstance(step, Carry):
        return False
    return all(node.size >= operand.size for node in step.outputs)


def is_numerator(step: Step, operand: Node) -> bool:
    return step.has(Trait.DIVIDES) and operand is step.inputs[0]


def is_linear(step: Step, operand: Node) -> bool:
    """Whether the result is the operand, or a multiple of it by something smaller, with or without other terms."""
    if step.has(Trait.MULTIPLIES) or is_numerator(step, operand):
        has_smaller_factor = any(x.size < operand.size or not x.shape for x in step.inputs)
        return has_smaller_factor and operand.size == step.result.size
    return step.is_move or step.has(Trait.ADDS | Trait.NEGATES | Trait.JOINS | Trait.CHOOSES)


class Flow:
    """Steps in the order that they run, with `Link`s in place of calls."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = list(steps)
        self.products = [step for step in self.steps if step.is_product]
        self.maker: dict[Node, Step] = {}
        self.readers: dict[Node, list[Step]] = collections.defaultdict(list)
        for step in self.steps:
            self.maker.update(dict.fromkeys(step.outputs, step))
            for node in dict.fromkeys(step.inputs):
                self.readers[node].append(step)

    @classmethod
    def of(cls, program: Program) -> Flow:
        return cls(_unrolled(program))

    def upstream(self, seeds: Iterable[Node], passes: Passes = always) -> set[Node]:
        """The seeds, and the float values that reach them where a label `passes`."""

        def sources(node: Node) -> list[Node]:
            step = self.maker.get(node)
            return [] if step is None else [x for x in step.inputs if passes(step, x)]

        return _reach(seeds, sources, _is_float)

    def downstream(self, seeds: Iterable[Node], passes: Passes = always) -> set[Node]:
        """The seeds, and the float values that they reach where a label `passes`."""

        def results(node: Node) -> list[Node]:
            return [y for step in self.readers[node] if passes(step, node) for y in step.outputs]

        return _reach(seeds, results, _is_float)

    def ancestors(self, seeds: Iterable[Node]) -> set[Node]:
        """The seeds and all that they depend on, through indices, masks and conditions too."""

        def sources(node: Node) -> list[Node]:
            step = self.maker.get(node)
            if step is None:
                return []
            return [*step.inputs, *step.controls] if isinstance(step, Link) else step.inputs

        return _reach(seeds, sources, lambda node: True)

    def making(self, nodes: set[Node]) -> Flow:
        """The part that makes these nodes."""
        return Flow(step for step in self.steps if not nodes.isdisjoint(step.outputs))


def _is_float(node: Node) -> bool:
    return node.has_type(jnp.inexact)


def _reach(
    seeds: Iterable[Node], neighbours: Callable[[Node], list[Node]], counts: Callable[[Node], bool]
) -> set[Node]:
    found, frontier = set(), list(seeds)
    while frontier:
        node = frontier.pop()
        if node not in found and counts(node):
            found.add(node)
            frontier += neighbours(node)
    return found


def _unrolled(program: Program) -> Iterator[Step]:
    for step in program.steps:
        if not isinstance(step, Call):
            yield step
            continue
        for inner in step.programs:
            yield from _entrances(step, inner)
            yield from _unrolled(inner)
        yield from _exits(step)


def _entrances(call: Call, program: Program) -> Iterator[Link]:
    for index, (operand, node) in enumerate(call.arguments(program)):
        if index < call.carries:
            yield _link(call, Carry, [operand, call.body.outputs[index]], node)
        else:
            yield _link(call, Slice if isinstance(call, Scan) else Link, [operand], node)


def _exits(call: Call) -> Iterator[Link]:
    for index, node in enumerate(call.outputs):
        if index < call.carries:
            yield _link(call, Link, [call.inputs[index], call.body.outputs[index]], node)
        else:
            sources = [program.outputs[index] for program in call.programs]
            yield _link(call, Slice if isinstance(call, Scan) else Link, sources, node)


def _link(call: Call, kind: type[Link], sources: list[Node], node: Node) -> Link:
    controls: Any = ()
    if isinstance(call, Cond):
        controls = call.inputs[:1]
    elif isinstance(call, While):
        controls = call.programs[0].outputs
    return call.as_a(kind, inputs=sources, outputs=[node], programs=(), controls=tuple(controls))
