"""What a rule works with, beside its operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
from jax import lax

from ..observer import Observer
from ..program import Node, Program, Step, StepType
from ..registry import Trait
from .value import Value


@dataclasses.dataclass(frozen=True)
class Op(Generic[StepType]):
    """`captured` are the values that the step's sub-programs read from outside, and `run` emits one of those.

    `traces` are shared by the steps of one function.
    """

    step: StepType
    observer: Observer
    captured: Mapping[Node, Value]
    run: Callable[[Program, Mapping[Node, Value]], list[Value]]
    traces: dict[Hashable, Callable[..., Any]]

    @property
    def params(self) -> Any:
        return self.step.params

    def bind(self, *arrays: Any, **changed_params: Any) -> list[Any]:
        """Applies the step's primitive to other operands."""
        primitive, params = self.step.origin.primitive, dict(self.params)
        if "precision" in params and params["precision"] is None:
            params["precision"] = _default_precision(self.step)
        results = primitive.bind(*arrays, **primitive.get_bind_params(params | changed_params))
        return list(results) if primitive.multiple_results else [self.permuted(results)]

    def permuted(self, result: Any) -> Any:
        return result if self.step.permutation is None else jnp.transpose(result, self.step.permutation)

    def as_written(self, *values: Value) -> list[Value]:
        return [Value(result) for result in self.bind(*(value.wide for value in values))]

    def traced_once(self, function: Callable[..., Any], *key: Hashable) -> Callable[..., Any]:
        """The function of this step, or the same one of an earlier step that is alike. Most layers are."""
        step = self.step
        key = step.origin.primitive, step.origin.context, tuple(step.params.items()), step.permutation, *key
        return self.traces.setdefault(key, jax.jit(function, inline=True))

    def call(self, program: Program, *inputs: Value) -> list[Value]:
        arguments = dict(zip(program.inputs, inputs, strict=True))
        return self.run(program, {**self.captured, **arguments})


# Called as `rule(op, *operands)`.
Rule = Callable[..., list[Value]]


def _default_precision(step: Step) -> Any:
    """The process-wide default, which the trace left out, still holds for what runs as written."""
    name = jax.default_matmul_precision.value
    if name is None:
        return None
    if name not in lax.DotAlgorithmPreset.__members__:
        return lax.Precision(name), lax.Precision(name)
    takes_an_algorithm = not step.has(Trait.CONVOLVES | Trait.RAGGED)
    return lax.DotAlgorithmPreset[name] if takes_an_algorithm else None
