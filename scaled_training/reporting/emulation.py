"""Runs a program in float32: as the reference, or with a switch on each quantization.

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

from ..core.formats import Format
from ..core.numerics import noise, products, scaling
from ..core.storage import is_float
from ..core.xla import scheduling
from ..transform.emit.interpreter import Interpreter
from ..transform.emit.op import Op
from ..transform.emit.products import multiply
from ..transform.emit.rules import RULES
from ..transform.emit.value import Value
from ..transform.label import Labels
from ..transform.observer import Observer
from ..transform.plan import Plan
from ..transform.plan.steps import Bound, Descale, Keep, Measure, Norms, Operand, Product, Purpose, Quantize, ZeroUnused
from ..transform.program import Call, Node, Program, Step
from ..transform.registry import Family, Trait
from .naming import Layer, source_line

_TYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type")


@dataclasses.dataclass(frozen=True)
class Cast:
    """A line of the user's that computes in fewer than 32 bits."""

    source: str
    dtype: str


Suspect = Layer | Cast


def _is_short_float(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def cast_of(step: Step) -> Cast | None:
    types = [] if isinstance(step, Call | Keep) else [x.dtype for x in step.outputs if _is_short_float(x.dtype)]
    return Cast(source_line(step), types[0].name) if types else None


def rounded_to(step: Step) -> tuple[Format, ...]:
    """The formats in which the policy loses precision here, if any. A measured operand counts with its matmul."""
    if isinstance(step, Product) and step.is_quantized:
        return step.formats
    if isinstance(step, Quantize) and (step.purpose is Purpose.ACTIVATION or step.is_bounded):
        return (step.format,)
    return ()


def _widened(value: Value) -> Value:
    x = value.wide
    return Value(jnp.asarray(x, jnp.float32) if _is_short_float(getattr(x, "dtype", None)) else x)


def _in_float32(op: Op[Any], values: Sequence[Value]) -> list[Any]:
    """The step in float32, if its primitive takes any float type."""
    step, arrays = op.step, [_widened(value).data for value in values]
    if step.has(Trait.CASTS) and _is_short_float(step.result.dtype) and step.result.dtype == step.inputs[0].dtype:
        return arrays
    has_jaxprs = any(True for _ in jaxprs_in_params(step.params))
    if has_jaxprs or step.has(Trait.READS_BITS) or step.family in (None, Family.CUSTOM, Family.WIDE):
        typed = [x.astype(n.dtype) if _is_short_float(n.dtype) else x for x, n in zip(arrays, step.inputs, strict=True)]
        return [_widened(Value(result)).data for result in op.bind(*typed)]
    changes: dict[str, Any] = {
        key: np.dtype(np.float32) for key in _TYPE_PARAMS if _is_short_float(step.params.get(key))
    }
    if step.family is Family.BILINEAR:
        changes["precision"] = products.HIGHEST
    return op.bind(*arrays, **changes)


def _rounded(x: Value, operand: Operand, scale: Value | None = None) -> Value:
    """Under the scales of a bound, or else under measured ones."""
    format = operand.format
    if format.is_rounded_by_product:
        return x
    if scale is not None:
        scales = [scale.data]
    else:
        scales = [] if format.ceiling is None else [scaling.measured_scale(x.float32, format, operand.row_axes)]
    data = scaling.quantize_under(x.float32, format, *scales, may_exceed=scale is not None)
    return Value(scheduling.committed_cast(data), tuple(scales))


def _as_planned(op: Op[Any], values: Sequence[Value], exact: jax.Array) -> Value:
    """The result of a step that quantizes."""
    step = op.step
    if isinstance(step, Quantize):
        return _rounded(values[0], Operand(step.format), values[1] if step.is_bounded else None)
    in_float32 = dataclasses.replace(op, step=step.replace(outputs=[Node(jax.typeof(exact))]))
    (result,) = multiply(in_float32, *map(_rounded, values, step.operands), *values[2:])
    return result


def _emulate(switch: Callable[[Suspect | None], Any], layer: Any, op: Op[Any], *values: Value) -> list[Value]:
    step = op.step
    if isinstance(step, Call):
        inner = dataclasses.replace(op, run=lambda *args: list(map(_widened, op.run(*args))))
        return RULES[type(step)](inner, *(x if x.scales else _widened(x) for x in values))
    if isinstance(step, Keep):
        return list(values)
    if isinstance(step, Measure):
        return [Value(np.ones(step.result.shape, np.float32))]
    if isinstance(step, Norms):
        values = values[0], _rounded(values[0], Operand(step.format, step.axes))
    if isinstance(step, Norms | Bound | ZeroUnused):
        return RULES[type(step)](op, *values)
    results = [_widened(values[0]).data] if isinstance(step, Quantize | Descale) else _in_float32(op, values)
    if rounded_to(step):
        results = [jnp.where(switch(layer(step)), _as_planned(op, values, results[0]).wide, results[0])]
    if layer is not None and (cast := cast_of(step)):
        results = [_cast_if(switch(cast), x, node.dtype) for x, node in zip(results, step.outputs, strict=True)]
    return list(map(Value, results))


def _cast_if(is_on: jax.Array, x: jax.Array, dtype: Any) -> jax.Array:
    return (
        jnp.where(is_on, scheduling.committed_cast(x.astype(dtype)).astype(x.dtype), x) if _is_short_float(dtype) else x
    )


def _outputs(
    program: Program, inputs: Sequence[Value], constants: Mapping[Node, Any], switch: Any = None, layer: Any = None
) -> list[Any]:
    rule = functools.partial(_emulate, switch, layer)
    interpreter = Interpreter(lambda _: rule, Observer(), constants)
    results = interpreter.run(program, dict(zip(program.inputs, inputs, strict=True)))
    return [jnp.asarray(_widened(value).data) for value in results]


def reference(
    shakes: jax.Array, plan: Plan, labels: Labels, arguments: Sequence[Any], constants: Any, observer: Observer
) -> list[Any]:
    """Emits the traced program, with no plan. Each argument's entries move by a relative amount of up to its shake."""

    def shaken(index: int, x: Any) -> Value:
        if not is_float(x):
            return Value(x)
        bits = noise.noise_bits(noise.step_seed(index), x.shape)
        wide, uniform = _widened(Value.of(x)).data, bits.astype(jnp.int32).astype(jnp.float32) * 2.0**-31
        return Value(wide * (1 + shakes[index] * uniform).astype(wide.dtype))

    return _outputs(labels.program.pruned(), [shaken(index, x) for index, x in enumerate(arguments)], constants)


def switched(
    switches: Mapping[Suspect, Any], plan: Plan, labels: Labels, arguments: Sequence[Any], constants: Any, seen: Any
) -> list[Any]:
    """Emits the plan. A layer or a cast loses precision only if its switch is on."""
    return _outputs(plan.program, list(map(Value.of, arguments)), constants, switches.__getitem__, seen.layer)
