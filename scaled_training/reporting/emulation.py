"""Runs a program in float32: as the reference, or with each of its roundings behind a switch.

The switches are arguments of the compiled program, so a search tries many settings and compiles once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from ..core.formats import FLOAT32, Format
from ..core.numerics import noise, products, scaling
from ..core.storage import is_float
from ..core.xla import scheduling
from ..transform.emit import run
from ..transform.emit.calls import CALLS
from ..transform.emit.operation import Op, Value
from ..transform.emit.products import multiply
from ..transform.label import Labels
from ..transform.observer import Observer
from ..transform.plan import Plan
from ..transform.plan.draft import KEEP, MEASURE, ROUND
from ..transform.plan.formats import Choice
from ..transform.program import Node, Program, Step
from ..transform.registry import Family, family_of
from .naming import Layer, source_line

_TYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type")


@dataclasses.dataclass(frozen=True)
class Cast:
    """A line of the user's that computes in a narrow type."""

    source: str
    dtype: str


Suspect = Layer | Cast


def _is_narrow(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def _type(node: Node) -> Any:
    return getattr(node.aval, "dtype", None)


def cast_of(step: Step) -> Cast | None:
    types = [] if step.programs or step.name == KEEP else [_type(x) for x in step.outputs if _is_narrow(_type(x))]
    return Cast(source_line(step), types[0].name) if types else None


def rounds(step: Step) -> bool:
    """Whether the policy loses precision here. An operand's rounding counts with its product."""
    is_narrow_product = isinstance(step.choice, Choice) and step.choice.lhs != FLOAT32
    return is_narrow_product or (step.name == ROUND and step.params["role"] != "operand")


def _widened(value: Value) -> Value:
    x = value.wide
    return Value(jnp.asarray(x, jnp.float32) if _is_narrow(getattr(x, "dtype", None)) else x)


def _in_float32(op: Op, values: Sequence[Value]) -> list[Any]:
    """The step without its narrow types, if its primitive takes any float type."""
    step, arrays = op.step, [_widened(value).data for value in values]
    if step.name == "reduce_precision" and _is_narrow(_type(step.outputs[0])):
        return arrays
    is_typed = step.name in ("bitcast_convert_type", "nextafter") or any(True for _ in jaxprs_in_params(step.params))
    if is_typed or family_of(step) in (None, Family.CUSTOM, Family.WIDE):
        pairs = zip(arrays, map(_type, step.inputs), strict=True)
        return [_widened(Value(y)).data for y in op.bind(*(x.astype(t) if _is_narrow(t) else x for x, t in pairs))]
    changes: dict[str, Any] = {key: np.dtype(np.float32) for key in _TYPE_PARAMS if _is_narrow(step.params.get(key))}
    return op.bind(
        *arrays, **changes, **({"precision": products.HIGHEST} if family_of(step) is Family.BILINEAR else {})
    )


def _rounded(x: Value, format: Format) -> Value:
    if format.block:
        return x
    scales = [] if format.ceiling is None else [scaling.measured_scale(x.float32, format)]
    return Value(scheduling.kept_rounded(scaling.quantize(x.float32, format, *scales)), tuple(scales))


def _emulate(switch: Callable[[Suspect | None], Any], layer: Any, op: Op, *values: Value) -> list[Value]:
    step = op.step
    if step.programs:
        inner = dataclasses.replace(op, run=lambda *args: list(map(_widened, op.run(*args))))
        return CALLS[step.name](inner, *(x if x.scales else _widened(x) for x in values))
    if step.name in (KEEP, MEASURE):
        return list(values) if step.name == KEEP else [Value(np.float32(1))]
    results = [_widened(values[0]).data] if step.name == ROUND else _in_float32(op, values)
    if rounds(step):
        if step.name == ROUND:
            narrow = _rounded(values[0], step.choice)
        else:
            wide = dataclasses.replace(op, step=step.replace(outputs=[Node(jax.typeof(results[0]))]))
            (narrow,) = multiply(wide, *map(_rounded, values, (step.choice.lhs, step.choice.rhs)), *values[2:])
        results = [jnp.where(switch(layer(step)), narrow.wide, results[0])]
    if layer is not None and (cast := cast_of(step)):
        results = [
            jnp.where(switch(cast), scheduling.kept_rounded(x.astype(t)).astype(x.dtype), x) if _is_narrow(t) else x
            for x, t in zip(results, map(_type, step.outputs), strict=True)
        ]
    return list(map(Value, results))


def _outputs(program: Program, inputs: Sequence[Value], switch: Any = None, layer: Any = None) -> list[Any]:
    rule = functools.partial(_emulate, switch, layer)
    results = run(lambda _: rule, Observer(), program, dict(zip(program.inputs, inputs, strict=True)))
    return [jnp.asarray(_widened(value).data) for value in results]


def reference(shakes: jax.Array, _: Plan, labels: Labels, arguments: Sequence[Any], observer: Observer) -> list[Any]:
    """Emits the traced program, with no plan. Each argument's entries move by a relative amount of up to its shake."""

    def shaken(index: int, x: Any) -> Value:
        if not is_float(x):
            return Value(x)
        bits = noise.noise_bits(noise.step_seed(index), x.shape)
        wide, uniform = _widened(Value.of(x)).data, bits.astype(jnp.int32).astype(jnp.float32) * 2.0**-31
        return Value(wide * (1 + shakes[index] * uniform).astype(wide.dtype))

    return _outputs(labels.program.pruned(), [shaken(index, x) for index, x in enumerate(arguments)])


def switched(switches: Mapping[Suspect, Any], plan: Plan, _: Labels, arguments: Sequence[Any], seen: Any) -> list[Any]:
    """Emits the plan. A layer or a cast rounds only if its switch is on."""
    return _outputs(plan.program, list(map(Value.of, arguments)), switches.__getitem__, seen.layer)
