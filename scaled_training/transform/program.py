"""The program that the passes hand each other: steps that read and write nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from ..core.paths import Path
from ..core.policy import Policy


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A variable in the user's own type, or a constant."""

    aval: Any
    constant: Any = None
    is_literal: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return getattr(self.aval, "size", 0)

    @property
    def is_zero(self) -> bool:
        return self.is_literal and not self.shape and bool(self.constant == 0)

    def has_type(self, kind: Any) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, kind)


@dataclasses.dataclass(frozen=True)
class Place:
    """What a name stack says about the steps under it. What `jax.checkpoint` recomputes is forward."""

    layer: Path
    is_backward: bool
    is_differentiated: bool
    is_strict: bool
    scope: Policy | None
    scope_is_explicit: bool  # a `policy_scope`, and not the default of a nested transform


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One primitive, applied. The plan adds steps of its own, each with the equation of the step that it serves."""

    name: str
    params: Mapping[str, Any]
    inputs: list[Node]
    outputs: list[Node]
    programs: list[Program]
    eqn: JaxprEqn
    callers: tuple[JaxprEqn, ...]  # the inlined calls that it was in, innermost first
    name_stack: Any  # within its program
    place: Place
    permutation: tuple[int, ...] | None = None  # of a matmul's result
    choice: Any = None  # in a plan: the formats that it works in
    parameter: Path = ()  # in a plan: the parameter that the step works for
    module: Path = ()  # for a matmul without one, what the parameters behind its operands have in common

    @property
    def factors(self) -> list[Node]:
        """What a product multiplies. A ragged one reads its group sizes too."""
        return self.inputs[:2]

    def replace(self, **changes: Any) -> Step:
        return dataclasses.replace(self, **changes)

    def source(self, frames: int = 1) -> str:
        """The user's file and line."""
        lines = (source_info_util.summarize(eqn.source_info, frames) for eqn in (self.eqn, *self.callers))
        return next(filter(None, lines), "") if frames == 1 else " ".join(lines)

    def captured(self) -> list[Node]:
        """The variables that its sub-programs read from the programs around them."""
        return list(dict.fromkeys(node for program in self.programs for node in program.captured()))

    def reads(self) -> list[Node]:
        return self.inputs + self.captured() if self.programs else self.inputs

    def reading(self, others: Mapping[Node, Node]) -> Step:
        """A copy that reads other nodes, in its sub-programs too."""
        programs = [
            Program(p.inputs, [step.reading(others) for step in p.steps], [others.get(x, x) for x in p.outputs])
            for p in self.programs
        ]
        return self.replace(inputs=[others.get(node, node) for node in self.inputs], programs=programs)


@dataclasses.dataclass(eq=False)
class Program:
    """A loop's inputs are its carries, then its scanned slices. Loops and `remat2` capture the rest."""

    inputs: list[Node]
    steps: list[Step]
    outputs: list[Node]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for program in step.programs:
                yield from program.all_steps()

    def captured(self) -> list[Node]:
        own = {*self.inputs, *(node for step in self.steps for node in step.outputs)}
        read = dict.fromkeys([*(node for step in self.steps for node in step.reads()), *self.outputs])
        return [node for node in read if node not in own and node.constant is None]

    def pruned(self) -> Program:
        """Without the steps, and a scan's inputs, outputs and carries, that nothing needs."""
        needed, live = set(self.outputs), []
        for step in reversed(self.steps):
            if step.eqn.effects or not needed.isdisjoint(step.outputs):
                if step.programs:
                    step = _pruned_call(step, needed)
                needed.update(step.reads())
                live.append(step)
        return Program(self.inputs, live[::-1], self.outputs)


def _pruned_call(step: Step, needed: set[Node]) -> Step:
    if step.name not in ("scan", "remat2"):
        return step.replace(programs=[program.pruned() for program in step.programs])
    (body,), carries = step.programs, step.params.get("carries", 0)
    grown = [i for i, node in enumerate(step.outputs) if node in needed]
    while True:  # a carry is needed if the body reads it for something that is
        kept, pruned = grown, Program([], body.steps, [body.outputs[i] for i in grown]).pruned()
        read = set(pruned.captured())
        if (grown := sorted({*kept, *(i for i in range(carries) if body.inputs[i] in read)})) == kept:
            break
    used = [i for i, node in enumerate(body.inputs) if node in read or (i < carries and i in kept)]
    pruned.inputs = [body.inputs[i] for i in used]
    params = {**step.params, "carries": sum(i < carries for i in kept)}
    inputs, outputs = [step.inputs[i] for i in used], [step.outputs[i] for i in kept]
    return step.replace(params=params, inputs=inputs, outputs=outputs, programs=[pruned])
