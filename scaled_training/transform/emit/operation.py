"""`Op`: one step being emitted, with what its rule may call on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..observer import Observer
from ..program import Node, Program, Step
from .value import Value


@dataclasses.dataclass
class Op:
    """`captured` are the values that the step's sub-programs read from outside, and `run` emits one of those."""

    step: Step
    observer: Observer
    captured: Mapping[Node, Value]
    run: Callable[[Program, Mapping[Node, Value]], list[Value]]

    @property
    def params(self) -> Any:
        return self.step.params

    def bind(self, *arrays: Any, **changed_params: Any) -> list[Any]:
        """Applies the step's primitive to other operands."""
        primitive, params = self.step.eqn.primitive, {**self.params}
        if params.get("precision", ()) is None:
            params["precision"] = _default_precision(self.step)
        results = primitive.bind(*arrays, **primitive.get_bind_params(params | changed_params))
        if self.step.permutation is not None:
            results = jnp.transpose(results, self.step.permutation)
        return list(results) if primitive.multiple_results else [results]

    def as_written(self, *values: Value) -> list[Value]:
        return [Value(result) for result in self.bind(*(value.wide for value in values))]

    def call(self, program: Program, *inputs: Value) -> list[Value]:
        return self.run(program, {**self.captured, **dict(zip(program.inputs, inputs, strict=True))})


def _default_precision(step: Step) -> Any:
    """The process-wide default, which the trace left out, still holds for what runs as written."""
    name = jax.config.jax_default_matmul_precision
    if name in lax.DotAlgorithmPreset.__members__:
        return lax.DotAlgorithmPreset[name] if step.name == "dot_general" else None
    return name and (lax.Precision(name),) * 2
