"""A program and all its sub-programs as one graph, so that a label crosses loops, branches and checkpoints."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator

import jax.numpy as jnp

from ..program import Node, Program, Step
from ..registry import SUMS, Family, family_of

# Steps that stand for a value's way into or out of a sub-program. Each has one result.
PASS = "(pass)"  # the same value, or one of several
SLICE = "(slice)"  # a scan takes a slice, or stacks one
CARRY = "(carry)"  # a loop's initial value, or what its last iteration gave

Passes = Callable[[Step, Node], bool]


class Flow:
    def __init__(self, program: Program) -> None:
        self.steps = list(_unrolled(program))
        self.maker = {node: step for step in self.steps for node in step.outputs}
        self.readers: dict[Node, list[Step]] = collections.defaultdict(list)
        for step in self.steps:
            for node in dict.fromkeys(step.inputs):
                self.readers[node].append(step)
        self.products = [step for step in self.steps if is_product(step)]

    def upstream(self, seeds: Iterable[Node], passes: Passes) -> set[Node]:
        """The seeds, and the float values that reach them where `passes(step, operand)`."""
        maker = self.maker
        return _reach(seeds, lambda y: [x for x in maker[y].inputs if passes(maker[y], x)] if y in maker else [])

    def downstream(self, seeds: Iterable[Node], passes: Passes = lambda *_: True) -> set[Node]:
        return _reach(seeds, lambda x: [y for step in self.readers[x] if passes(step, x) for y in step.outputs])


def _reach(seeds: Iterable[Node], neighbours: Callable[[Node], list[Node]]) -> set[Node]:
    found, frontier = set(), list(seeds)
    while frontier:
        if (node := frontier.pop()) not in found and node.has_type(jnp.inexact):
            found.add(node)
            frontier += neighbours(node)
    return found


def is_product(step: Step) -> bool:
    nodes = (*step.factors, *step.outputs)
    return family_of(step) is Family.BILINEAR and all(node.has_type(jnp.floating) and node.size for node in nodes)


def is_move(step: Step) -> bool:
    """Whether the results hold the first operand's entries."""
    if family_of(step) is Family.MOVES:
        return len(step.inputs) == 1 or step.name not in ("device_put", "optimization_barrier")
    # `jax.checkpoint` puts a `reduce_precision` that changes nothing on what it saves.
    return step.name in (PASS, SLICE, CARRY, "convert_element_type", "reduce_precision")


def is_entrywise(step: Step, operand: Node) -> bool:
    return not is_product(step) and step.name != CARRY and all(node.size >= operand.size for node in step.outputs)


def is_linear(step: Step, operand: Node) -> bool:
    """Whether the result is the operand, or a multiple of it by something smaller, with or without other terms."""
    if step.name == "mul" or (step.name == "div" and operand is step.inputs[0]):
        return operand.size == step.outputs[0].size and any(x.size < operand.size or not x.shape for x in step.inputs)
    return is_move(step) or step.name in (*SUMS, "concatenate", "neg", "select_n")


def keeps_values(step: Step) -> bool:
    """Whether it is a move that would do the same to data under any scale."""
    if step.name == "gather":
        return not (step.params["fill_value"] and math.isfinite(step.params["fill_value"]))
    if step.name == "convert_element_type":
        return step.params["new_dtype"] == step.inputs[0].aval.dtype and step.params["sharding"] is None
    if step.name == "reduce_precision":
        return step.params["exponent_bits"] >= 8 and step.params["mantissa_bits"] >= 23
    return is_move(step)


def _unrolled(program: Program) -> Iterator[Step]:
    for step in program.steps:
        if not step.programs:
            yield step
            continue
        body = step.programs[-1]
        carries = len(step.inputs) if step.name == "while" else step.params.get("carries", 0)
        other = SLICE if step.name == "scan" else PASS
        for each in step.programs:
            operands = step.inputs[len(step.inputs) - len(each.inputs) :]  # `cond` has an index in front
            for i, (operand, node) in enumerate(zip(operands, each.inputs, strict=True)):
                name, sources = (CARRY, [operand, body.outputs[i]]) if i < carries else (other, [operand])
                yield step.replace(name=name, inputs=sources, outputs=[node], programs=[])
            yield from _unrolled(each)
        for i, node in enumerate(step.outputs):
            sources = [step.inputs[i], body.outputs[i]] if i < carries else [each.outputs[i] for each in step.programs]
            yield step.replace(name=PASS if i < carries else other, inputs=sources, outputs=[node], programs=[])
