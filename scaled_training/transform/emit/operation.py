"""What a rule works with: the step that is being emitted, and its operands as they are held."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...core.formats import Format
from ...core.layout import PLAIN, Layout
from ...core.numerics import scaling
from ...core.scaled_array import ScaledArray, is_scaled
from ..observer import Observer
from ..program import Node, Program, Step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """`data` times each of `scales`. A product has two, as their product can leave float32's range."""

    data: Any
    scales: tuple[Any, ...] | None = None  # None if `data` is the array itself. Otherwise the array is float32.
    layout: Layout = dataclasses.field(default=PLAIN, metadata={"static": True})
    exact: Any = None  # for `report`, what a rounded operand was before

    @classmethod
    def of(cls, x: Any) -> Value:
        return cls(x.data, tuple(x.parts().values())[1:], x.layout) if is_scaled(x) else cls(x)

    @property
    def wide(self) -> Any:
        """The array that the user's program has here."""
        if self.scales is None:
            return self.data
        return scaling.widen(self.data, *self.scales, layout=self.layout)

    @property
    def _is_whole(self) -> bool:
        """Whether these are the parts of a `ScaledArray`."""
        return len(self.scales or ()) == 1 + self.layout.has_outer_scale

    @property
    def has_scalar_scales(self) -> bool:
        return self.scales is not None and not any(scale.ndim for scale in self.scales) and not self.layout.named_format

    @property
    def unrounded(self) -> jax.Array:
        return self.float32 if self.exact is None else self.exact

    def holding(self, data: Any) -> Value:
        return Value(data, self.scales, self.layout)

    def stored_as(self, format: Format) -> ScaledArray | None:
        """The value as a `ScaledArray`, if it is held in that format."""
        is_held = self._is_whole and self.layout.format(self.data) == format
        return ScaledArray.of(self.layout, self.data, *self.scales or ()) if is_held else None

    @property
    def float32(self) -> jax.Array:
        return jnp.asarray(self.wide, jnp.float32)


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
        return list(results) if primitive.multiple_results else [self.permuted(results)]

    def permuted(self, result: Any) -> Any:
        return result if self.step.permutation is None else jnp.transpose(result, self.step.permutation)

    def as_written(self, *values: Value) -> list[Value]:
        return [Value(result) for result in self.bind(*(value.wide for value in values))]

    def call(self, program: Program, *inputs: Value) -> list[Value]:
        return self.run(program, {**self.captured, **dict(zip(program.inputs, inputs, strict=True))})


def _default_precision(step: Step) -> Any:
    """The process-wide default, which the trace left out, still holds for what runs as written."""
    name = jax.default_matmul_precision.value
    if name in lax.DotAlgorithmPreset.__members__:
        return lax.DotAlgorithmPreset[name] if step.name == "dot_general" else None
    return name and (lax.Precision(name),) * 2
