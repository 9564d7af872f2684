"""The fourth pass: from a plan to JAX operations. `report` is the same pass with an observer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from ...core import storage
from ...core.numerics import measuring, noise, rounding, scaling
from ...core.paths import Path
from ...core.scaled_array import ScaledArray
from ...core.tracing.markers import refuse_derivative
from ...core.xla.mesh import varying_axes
from ..label import Labels
from ..observer import Observer
from ..plan import Plan
from ..plan.results import Export, Rounding
from ..program import Node, Program, Step
from .operation import Op, Value
from .rules import rule_for


def emit(plan: Plan, labels: Labels, arguments: Sequence[Any], observer: Observer) -> list[Any]:
    program = plan.program
    for node in dict.fromkeys(x for step in program.all_steps() for x in step.inputs if x.constant is not None):
        node.constant = _guarded(node.constant)
    inputs = [jax.tree.map(_guarded, Value.of(x)) for x in arguments]
    values = run(rule_for, observer, program, dict(zip(program.inputs, inputs, strict=True)))
    pairs = zip(values, program.outputs, strict=True)
    counters = [value.data for value, node in pairs if not node.shape and node.has_type(jnp.integer)]
    exports = zip(values, plan.exports, labels.results, strict=True)
    return [_export(x, how, leaf.path, counters) for x, how, leaf in exports]


def _guarded(x: Any) -> Any:
    """Differentiating the emitted program would send unscaled gradients through its narrow casts."""
    return refuse_derivative(x) if isinstance(x, jax.core.Tracer) and storage.is_float(x) else x


def run(rules: Callable[[Step], Any], observer: Observer, program: Program, given: Mapping[Node, Value]) -> list[Value]:
    values, widened = dict(given), dict[Node, Value]()
    reads = [step.reads() for step in program.steps]
    last_reader = {node: index for index, nodes in enumerate([*reads, program.outputs]) for node in nodes}
    outer_names = source_info_util.current_name_stack()

    def read(node: Node) -> Value:
        return values[node] if node.constant is None else Value(node.constant)

    for index, step in enumerate(program.steps):
        traceback, names = step.eqn.source_info.traceback, outer_names + step.name_stack
        with source_info_util.user_context(traceback, name_stack=names), step.eqn.ctx.manager:
            captured = {node: values[node] for node in reads[index][len(step.inputs) :]}
            op, rule = Op(step, observer, captured, functools.partial(run, rules, observer)), rules(step)
            if rule is None:
                widened |= {x: Value(read(x).wide) for x in dict.fromkeys(step.inputs) if x not in widened}
            operands = [read(node) if rule else widened[node] for node in step.inputs]
            results = (rule or Op.as_written)(op, *operands)
            observer.computed(step, operands, results)
        values.update(zip(step.outputs, results, strict=True))
        for node in reads[index]:  # outside `jit` these are real buffers
            if last_reader[node] == index:
                values.pop(node, None)
                widened.pop(node, None)
    return [read(node) for node in program.outputs]


def _export(value: Value, export: Export, path: Path, counters: Sequence[Any]) -> Any:
    if export.format is None:
        return jnp.asarray(value.wide)
    if export.rounding is Rounding.STORED:
        held = value.stored_as(export.format)
        return storage.held_like(storage.to_scaled(value.float32, export.format) if held is None else held, export.like)
    x = value.float32
    if export.rounding is Rounding.STOCHASTIC:  # there may be no step count, so the contents seed the noise too
        contents = jnp.sum(rounding.bits_of(x), dtype=jnp.int32)
        seed = sum(map(noise.step_seed, (contents, *counters)), noise.leaf_salt("/".join(path)))
        return storage.held_like(storage.to_scaled(x, export.format, jnp.asarray(seed)), export.like)
    bound = measuring.measure(x)
    if varying_axes(x):  # one scale for all shards, so that it can leave `shard_map` replicated
        bound = lax.pmax(bound, varying_axes(x))
    return ScaledArray(*scaling.narrow(x, export.format, bound))
