"""Runs a program's steps in turn, each by its rule."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax.extend import source_info_util

from ..observer import Observer
from ..program import Node, Origin, Program, Step
from .op import Op, Rule
from .value import Value


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """`rule_for` gives None for a step that runs as written, on dequantized values."""

    rule_for: Callable[[Step], Rule | None]
    observer: Observer
    constants: Mapping[Node, Any]
    traces: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def run(self, program: Program, given: Mapping[Node, Value]) -> list[Value]:
        values = _Values(self.constants, given)
        reads = [step.reads() for step in program.steps]
        last_reader = {node: index for index, nodes in enumerate([*reads, program.outputs]) for node in nodes}
        for index, step in enumerate(program.steps):
            with _as_traced(step.origin):
                values.write(step.outputs, self._apply(step, values))
            for node in reads[index]:
                if last_reader[node] == index:
                    values.forget(node)  # outside `jit` these are real buffers
        return [values.read(node) for node in program.outputs]

    def _apply(self, step: Step, values: "_Values") -> list[Value]:
        op = Op(step, self.observer, {node: values.read(node) for node in step.captured()}, self.run, self.traces)
        rule = self.rule_for(step)
        if rule is None:
            operands = [values.read_wide(node) for node in step.inputs]
            results = op.as_written(*operands)
        else:
            operands = [values.read(node) for node in step.inputs]
            results = rule(op, *operands)
        self.observer.computed(step, operands, results)
        return results


class _Values:
    """The nodes' values in one program."""

    def __init__(self, constants: Mapping[Node, Any], given: Mapping[Node, Value]) -> None:
        self._constants, self._values = constants, dict(given)
        self._widened: dict[Node, Value] = {}

    def read(self, node: Node) -> Value:
        return Value(self._constants[node]) if node.is_constant else self._values[node]

    def read_wide(self, node: Node) -> Value:
        """Dequantized once, for all its readers."""
        if node not in self._widened:
            self._widened[node] = Value(self.read(node).wide)
        return self._widened[node]

    def write(self, nodes: list[Node], values: list[Value]) -> None:
        self._values.update(zip(nodes, values, strict=True))

    def forget(self, node: Node) -> None:
        self._values.pop(node, None)
        self._widened.pop(node, None)


@contextlib.contextmanager
def _as_traced(origin: Origin) -> Iterator[None]:
    """What is emitted here has the user's line, names and settings, for errors and profiles."""
    names = source_info_util.current_name_stack() + origin.name_stack
    with source_info_util.user_context(origin.sources[0].traceback, name_stack=names), origin.context.manager:
        yield
