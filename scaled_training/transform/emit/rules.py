"""The rule for each type of step. Rules carry scales, and decide nothing."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from ...core import storage
from ...core.formats import FLOAT32_MAX, Format
from ...core.numerics import bounding, groups, measuring, scaling
from ...core.scaled_array import ScaledArray, checked, is_scaled
from ...core.xla import scheduling
from ...core.xla.mesh import explicit_spec
from ..plan.steps import (
    Bound,
    Custom,
    Descale,
    Formula,
    Keep,
    Measure,
    Move,
    Norms,
    Product,
    Purpose,
    Quantize,
    Send,
    Store,
    Transfer,
    Upcast,
    WithoutRule,
    ZeroUnused,
)
from ..program import Node, Step
from ..registry import Trait
from .calls import CALL_RULES
from .op import Op, Rule
from .products import multiply
from .value import Value

# A 16-bit sum rounds once for each device. Past this many, it travels in float32.
_MOST_NARROW_TERMS = 16


def rule_for(step: Step) -> Rule | None:
    """None for a step that runs as written, on dequantized values."""
    return RULES.get(type(step)) or _BY_PRIMITIVE.get(step.origin.primitive)


def _measure(op: Op[Measure], x: Value) -> list[Value]:
    op.observer.measured(op.step)
    return [Value(scaling.measured_scale(x.float32, op.step.format, op.step.row_axes))]


def _norms(op: Op[Norms], x: Value, quantized: Value) -> list[Value]:
    step, scale = op.step, math.prod(quantized.scales or (), start=jnp.ones((), jnp.float32))
    return [Value(bounding.largest_norms(x.float32, scale, step.format, step.axes, step.kept))]


def _bound(op: Op[Bound], *values: Value) -> list[Value]:
    step = op.step
    known: dict[Any, Any] = {node: value.wide for node, value in zip(step.formula.nodes, values, strict=True)}

    def evaluate(x: Formula | Node | float) -> Any:
        if isinstance(x, Formula) and x not in known:
            known[x] = x.function(*map(evaluate, x.operands))
        return known.get(x, x)

    return [Value(bounding.row_scales(evaluate(step.formula), step.format, step.result.shape))]


def _descale(op: Op[Descale], x: Value) -> list[Value]:
    return [Value(x.wide.astype(op.step.result.dtype))]


def _zero_unused(op: Op[ZeroUnused], x: Value, sizes: Value) -> list[Value]:
    return [Value(groups.without_unused_rows(x.wide, sizes.data, op.step.axis))]


def _upcast(op: Op[Upcast], x: Value) -> list[Value]:
    return [Value(x.data, ())]


def _quantize(op: Op[Quantize], x: Value, *measured: Value) -> list[Value]:
    step, exact, scales = op.step, x.float32, tuple(scale.data for scale in measured)
    data = scaling.quantize_under(exact, step.format, *scales, may_exceed=step.is_bounded or step.repeats is not None)
    if step.purpose is Purpose.OPERAND and not op.observer.compares:
        return [Value(data, scales)]  # with no barrier, so that one kernel can write it in both of its layouts
    result = Value(scheduling.committed_cast(data), scales)
    if step.purpose is Purpose.OPERAND:  # the matmul reports it
        return [dataclasses.replace(result, exact=exact)]
    op.observer.rounded(step, "activation", step.format, lambda: (exact, result.wide, math.prod(scales)))
    return [result]


def _keep(op: Op[Keep], *values: Value) -> list[Value]:
    leaves, treedef = jax.tree.flatten(list(values))
    return jax.tree.unflatten(treedef, scheduling.barrier(leaves))


def _move(op: Op[Move], x: Value, *indices: Value) -> list[Value]:
    if op.step.has(Trait.CASTS):  # one that changes no value
        return [x]
    return [x.holding(data) for data in op.bind(x.data, *(index.wide for index in indices))]


def _transfer(op: Op[Transfer], x: Value) -> list[Value]:
    """Nothing can be computed in a host's memory, so data goes as it is. Its scales follow it there."""
    (data,) = op.bind(x.data)
    space = jax.typeof(data).memory_space
    changes_memory = x.scales and space != jax.typeof(x.data).memory_space
    return [Value(data, jax.device_put(x.scales, space) if changes_memory else x.scales, x.layout)]


def _narrowed(op: Op[Any], x: Value, format: Format, bound: Callable[[Any], Any] = lambda own: own) -> ScaledArray:
    op.observer.measured(op.step)
    exact = x.float32
    result = ScaledArray(*scaling.quantize(exact, format, bound(measuring.measure(exact))))
    op.observer.rounded(op.step, "activation", format, lambda: (exact, Value.of(result).wide, result.scale))
    return result


def _send(op: Op[Send], x: Value) -> list[Value]:
    """Each device has a scale of its own, so the devices first agree on one that fits them all."""
    axes = tuple(jax.tree.leaves(op.params.get("axes", op.params.get("axis_name"))))
    if any(isinstance(axis, int) for axis in axes):  # `vmap` turns a named axis into a positional one
        return op.as_written(x)
    terms = math.prod(map(lax.axis_size, axes)) if op.step.has(Trait.SUMS_DEVICES) else 1
    if terms > _MOST_NARROW_TERMS:
        return op.as_written(x)

    def agreed_bound(own: jax.Array) -> jax.Array:
        return jnp.minimum(lax.pmax(own, axes) * terms, FLOAT32_MAX)

    agreed = _narrowed(op, x, op.step.format, agreed_bound)
    (data,) = op.bind(agreed.data)
    return [Value(data, (agreed.scale,))]


def _custom(op: Op[Custom], *values: Value) -> list[Value]:
    step = op.step
    operands = [_narrowed(op, x, format) if format else x.wide for x, format in zip(values, step.formats, strict=True)]
    rule: Any = step.facts.custom_rule
    results = rule(*operands, **op.params)
    if not step.origin.primitive.multiple_results:
        results = [results]
    return [_from_user(step, result, node) for result, node in zip(results, step.outputs, strict=True)]


def _from_user(step: Step, result: Any, node: Node) -> Value:
    result = checked(result) if is_scaled(result) else jnp.asarray(result)
    if (result.shape, result.dtype) != (node.shape, node.dtype):
        raise TypeError(
            f"The rule for '{step.name}' returned {result.dtype}{list(result.shape)} where the primitive, used at "
            f"{step.origin.line()}, gives {node.aval.str_short()}. Return quantized data as an st.ScaledArray, with "
            "its scale."
        )
    return Value.of(result)


def _store(op: Op[Store], new: Value, old: Value, seed: Value, keep_old: Value) -> list[Value]:
    format, stay_positive = op.step.format, op.params["stay_positive"]
    if op.params["format"] is not None:  # `as_scaled_array`
        return [Value.of(storage.to_scaled(new.float32, op.params["format"]))]
    never_keeps = op.step.inputs[3].is_zero
    keep = False if never_keeps else keep_old.data
    stored = None if format is None else old.stored_as(format)
    if stored is not None:
        return [Value.of(storage.store(new.wide, stored, seed.data, keep, stay_positive))]
    chosen = jnp.where(keep, old.wide, new.wide)
    if format is None:
        return [Value(chosen)]
    return [Value.of(storage.to_scaled(chosen, format, seed.data, stay_positive))]


def _without_rule(op: Op[WithoutRule], *values: Value) -> list[Value]:
    op.observer.lacked_rule(op.step)
    return op.as_written(*values)


def _wait_for(op: Op[Step], x: Value, stored: Value) -> list[Value]:
    held = stored.stored_as(stored.layout.format(stored.data)) if stored.has_scalar_scales else None
    return [x if held is None else x.holding(storage.after_storing(x.data, held))]


def _scatter_add(op: Op[Step], *values: Value) -> list[Value]:
    """One update for each row, as in a cross-entropy's gradient, is a selection, which fuses. A scatter doesn't."""
    if not _updates_each_row_once(op.step):
        return op.as_written(*values)
    operand, indices, updates = (value.wide for value in values)
    index, update = (jnp.reshape(x, (*operand.shape[:-1], 1)) for x in (indices, updates))
    sharding = jax.typeof(operand).sharding if any(explicit_spec(operand)) else None
    columns = lax.broadcasted_iota(int, operand.shape, operand.ndim - 1, out_sharding=sharding)
    return [Value(jnp.where(index.astype(int) == columns, operand + update, operand))]


def _updates_each_row_once(scatter: Step) -> bool:
    operand, _, updates = scatter.inputs
    numbers, rows = scatter.params["dimension_numbers"], tuple(range(len(operand.shape) - 1))
    is_by_row = bool(rows) and numbers.operand_batching_dims == numbers.scatter_indices_batching_dims == rows
    is_single = not numbers.update_window_dims and updates.size == math.prod(operand.shape[:-1])
    return is_by_row and is_single and scatter.params["mode"] is not lax.GatherScatterMode.CLIP


RULES: dict[type[Step], Rule] = {
    Product: multiply,
    Measure: _measure,
    Norms: _norms,
    Bound: _bound,
    Descale: _descale,
    Upcast: _upcast,
    ZeroUnused: _zero_unused,
    Quantize: _quantize,
    Keep: _keep,
    Move: _move,
    Transfer: _transfer,
    Store: _store,
    Send: _send,
    Custom: _custom,
    WithoutRule: _without_rule,
    **CALL_RULES,
}
_BY_PRIMITIVE: dict[Any, Rule] = {
    scheduling.wait_for_p: _wait_for,
    primitives.scatter_add_p: _scatter_add,
}
