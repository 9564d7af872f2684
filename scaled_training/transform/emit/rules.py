"""The rules for steps that round or move narrow data. They carry scales, and decide nothing."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...core import storage
from ...core.formats import FLOAT32_MAX, Format
from ...core.numerics import measuring, scaling
from ...core.scaled_array import ScaledArray, checked, is_scaled
from ...core.tracing import markers
from ...core.xla import scheduling
from ...core.xla.mesh import explicit_spec
from ..plan.draft import KEEP, MEASURE, ROUND
from ..plan.formats import Choice
from ..plan.rounding import NO_RULE
from ..program import Node, Step
from ..registry import RULES, Family, family_of
from .calls import CALLS
from .operation import Op, Value
from .products import multiply

_SUMS = ("psum", "psum_invariant", "reduce_scatter")
# A narrow sum rounds once for each device. Past this many, it travels in float32.
_MOST_NARROW_TERMS = 16


def _measure(op: Op, x: Value) -> list[Value]:
    op.observer.measured(op.step)
    return [Value(scaling.measured_scale(x.float32, op.step.choice))]


def _round(op: Op, x: Value, *scale: Value) -> list[Value]:
    exact, scales, format = x.float32, tuple(value.data for value in scale), op.step.choice
    data = scaling.quantize(exact, format, *scales, may_exceed="again" in op.params)
    if op.params["role"] == "operand":  # the product reports it
        return [Value(data, scales, exact=exact if op.observer.compares else None)]
    result = Value(scheduling.kept_rounded(data), scales)  # so that it crosses memory in this type
    op.observer.rounded(op.step, op.params["role"], format, lambda: (exact, result.wide, math.prod(scales)))
    return [result]


def _keep(op: Op, *values: Value) -> list[Value]:
    leaves, treedef = jax.tree.flatten(list(values))
    return jax.tree.unflatten(treedef, scheduling.barrier(leaves))


def _move(op: Op, x: Value, *others: Value) -> list[Value]:
    if op.step.name in ("convert_element_type", "reduce_precision"):
        return [x]
    return [x.holding(data) for data in op.bind(x.data, *(value.wide for value in others))]


def _narrowed(op: Op, x: Value, format: Format, bound: Callable[[Any], Any] = lambda own: own) -> ScaledArray:
    op.observer.measured(op.step)
    exact = x.float32
    result = ScaledArray(*scaling.narrow(exact, format, bound(measuring.measure(exact))))
    op.observer.rounded(op.step, "activation", format, lambda: (exact, Value.of(result).wide, result.scale))
    return result


def _collective(op: Op, x: Value) -> list[Value]:
    """Each device has a scale of its own, so the devices first agree on one that fits them all."""
    axes = op.params["axes"] if "axes" in op.params else op.params["axis_name"]
    axes = axes if isinstance(axes, tuple) else (axes,)
    is_named = not any(isinstance(axis, int) for axis in axes)  # `vmap` turns a named axis into a positional one
    terms = math.prod(lax.axis_size(axis) for axis in axes) if is_named and op.step.name in _SUMS else 1
    if not is_named or terms > _MOST_NARROW_TERMS:
        return op.as_written(x)
    agreed = _narrowed(op, x, op.step.choice, lambda own: jnp.minimum(lax.pmax(own, axes) * terms, FLOAT32_MAX))
    return [Value(op.bind(agreed.data)[0], (agreed.scale,))]


def _custom(op: Op, *values: Value) -> list[Value]:
    if not any(op.step.choice):
        return op.as_written(*values)
    pairs = zip(values, op.step.choice, strict=True)
    rule: Any = RULES[op.step.name]
    results = rule(*(_narrowed(op, x, format) if format else x.wide for x, format in pairs), **op.params)
    results = results if op.step.eqn.primitive.multiple_results else [results]
    return [_from_user(op.step, result, node) for result, node in zip(results, op.step.outputs, strict=True)]


def _from_user(step: Step, result: Any, node: Node) -> Value:
    result = checked(result) if is_scaled(result) else jnp.asarray(result)
    if (result.shape, result.dtype) != (node.aval.shape, node.aval.dtype):
        raise TypeError(
            f"The rule for '{step.name}' returned {result.dtype}{list(result.shape)} where the primitive, used at "
            f"{step.source()}, gives {node.aval.str_short()}. Return narrow data as an st.ScaledArray, with its scale."
        )
    return Value.of(result)


def _after(op: Op, x: Value, stored: Value) -> list[Value]:
    held = stored.stored_as(stored.layout.format(stored.data)) if stored.has_scalar_scales else None
    return [x if held is None else x.holding(storage.after_storing(x.data, held))]


def _behind(op: Op, x: Value, stored: Value) -> list[Value]:
    return [x.holding(scheduling.behind(x.data, stored.data))]


def _store(op: Op, new: Value, old: Value, seed: Value, keep_old: Value) -> list[Value]:
    format, stay_positive = op.step.choice, op.params["stay_positive"]
    if op.params["format"] is not None:  # `as_scaled_array`
        return [Value.of(storage.to_scaled(new.float32, format))]
    keep = False if op.step.inputs[3].is_literal and not keep_old.data else keep_old.data
    if format is not None and (held := old.stored_as(format)) is not None:
        return [Value.of(storage.store(new.wide, held, seed.data, keep, stay_positive))]
    chosen = jnp.where(keep, old.wide, new.wide)
    return [Value.of(chosen if format is None else storage.to_scaled(chosen, format, seed.data, stay_positive))]


def _scatter_add(op: Op, *values: Value) -> list[Value]:
    """One update for each row, as in a cross-entropy's gradient, is a selection, which fuses. A scatter doesn't."""
    (operand, indices, updates), numbers = (value.wide for value in values), op.params["dimension_numbers"]
    rows = tuple(range(jnp.ndim(operand) - 1))
    is_by_row = rows and numbers.operand_batching_dims == numbers.scatter_indices_batching_dims == rows
    is_single = not numbers.update_window_dims and jnp.size(updates) == math.prod(operand.shape[:-1])
    if not (is_by_row and is_single) or op.params["mode"] is lax.GatherScatterMode.CLIP:
        return [Value(*op.bind(operand, indices, updates))]
    index, update = (jnp.reshape(x, (*operand.shape[:-1], 1)) for x in (indices, updates))
    sharding = jax.typeof(operand).sharding if any(explicit_spec(operand)) else None
    is_target = index.astype(int) == lax.broadcasted_iota(int, operand.shape, len(rows), out_sharding=sharding)
    return [Value(jnp.where(is_target, operand + update, operand))]


def _without_rule(op: Op, *values: Value) -> list[Value]:
    op.observer.lacked_rule(op.step)
    return op.as_written(*values)


_BY_NAME: dict[str, Any] = {MEASURE: _measure, ROUND: _round, KEEP: _keep, "scatter-add": _scatter_add}
_BY_NAME |= {markers.store_p.name: _store, scheduling.after_p.name: _after, scheduling.behind_p.name: _behind}
_BY_FAMILY: dict[Family | None, Any] = {Family.CUSTOM: _custom, Family.COLLECTIVES: _collective}


def rule_for(step: Step) -> Callable[..., list[Value]] | None:
    """None for a step that runs as written, on true values."""
    if step.programs:
        return CALLS[step.name]
    if step.name in _BY_NAME or step.choice is None:
        return _BY_NAME.get(step.name)
    if isinstance(step.choice, Choice):
        return multiply
    return _without_rule if step.choice is NO_RULE else _BY_FAMILY.get(family_of(step), _move)
