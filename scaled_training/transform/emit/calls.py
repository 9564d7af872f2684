"""Loops, branches, rematerialization, and calls that carry shardings. Other calls are inlined by the trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..compat import open_jaxpr
from ..program import Annotated, Checkpoint, Cond, Program, Scan, ShardedJit, ShardMap, Step, While
from .op import Op, Rule
from .value import Value


def _wide(values: Sequence[Value]) -> list[Any]:
    return [value.wide for value in values]


def _plain(arrays: Sequence[Any]) -> list[Value]:
    return [Value(array) for array in arrays]


def _scan(op: Op[Scan], *values: Value) -> list[Value]:
    """Slices enter and leave as they are held. Carries are float32: quantizing one would swallow its increments."""
    carries = op.step.carries
    parts, treedef = jax.tree.flatten([_sliceable(stack) for stack in values[carries:]])
    stacked_parts = [part if part.ndim else None for part in parts]  # one scale serves every slice
    indices = jnp.arange(op.step.length) if op.observer.counts(op.step) else None

    types: list[Any] = []

    def iterate(carry: list[Any], scanned: tuple[list[Any], Any]) -> tuple[list[Any], list[Value]]:
        sliced, index = scanned
        slices = [whole if part is None else part for whole, part in zip(parts, sliced, strict=True)]
        with op.observer.iterating(index):
            results = op.call(op.step.body, *_plain(carry), *jax.tree.unflatten(treedef, slices))
        types.extend(result.data.dtype for result in results[carries:])
        return _wide(results[:carries]), [_stackable(result) for result in results[carries:]]

    options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
    final, stacks = lax.scan(iterate, _wide(values[:carries]), (stacked_parts, indices), **options)
    return _plain(final) + [_viewed(stack, dtype) for stack, dtype in zip(stacks, types, strict=False)]


def _stackable(x: Value) -> Value:
    """FP8 is stacked as bytes, or a CPU would convert the whole stack to float16 and back in every iteration."""
    is_fp8 = x.scales is not None and jnp.issubdtype(x.data.dtype, jnp.floating) and x.data.dtype.itemsize == 1
    return _viewed(x, jnp.uint8) if is_fp8 else x


def _viewed(x: Value, dtype: Any) -> Value:
    return x if x.data.dtype == dtype else x.holding(lax.bitcast_convert_type(x.data, dtype))


def _sliceable(stack: Value) -> Value:
    """The stack as it is held, unless a block or a column's scale spans several slices."""
    has_tall_blocks = stack.layout.block_size and stack.data.ndim == len(stack.layout.format(stack.data).block)
    has_column_scales = any(scale.ndim and len(scale) != len(stack.data) for scale in stack.scales or ())
    return Value(stack.wide) if has_tall_blocks or has_column_scales else stack


def _while(op: Op[While], *values: Value) -> list[Value]:
    condition, body = op.step.programs

    def goes_on(carry: list[Any]) -> Any:
        (result,) = op.call(condition, *_plain(carry))
        return result.data

    def iterate(carry: list[Any]) -> list[Any]:
        results = _wide(op.call(body, *_plain(carry)))
        if not condition.outputs[0].shape:
            return results
        active = goes_on(carry)  # under `vmap`, the lanes that have finished keep their values
        return [_where_active(active, new, old) for new, old in zip(results, carry, strict=True)]

    return _plain(lax.while_loop(lambda carry: jnp.any(goes_on(carry)), iterate, _wide(values)))


def _where_active(active: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(active, old.shape, range(active.ndim)), new, old)


def _cond(op: Op[Cond], index: Value, *values: Value) -> list[Value]:
    def run(program: Program) -> list[Any]:
        return _wide(op.call(program, *values))

    branches = [functools.partial(run, program) for program in op.step.programs]
    if op.params.get("branches_platforms") is None:
        return _plain(lax.switch(index.data, branches))
    by_platform = {}
    for platforms, branch in zip(op.params["branches_platforms"], branches, strict=True):
        by_platform.update(dict.fromkeys(platforms or ["default"], branch))
    return _plain(lax.platform_dependent(**by_platform))


def _checkpoint(op: Op[Checkpoint]) -> list[Value]:
    """The backward half of `jax.checkpoint`. Its `differentiated` flag keeps XLA from reusing the forward values."""
    prevent_cse, values = op.params["prevent_cse"], list(op.captured.values())

    @functools.partial(jax.checkpoint, prevent_cse=any(jax.tree.leaves(prevent_cse)))
    def recompute(values: list[Value]) -> list[Value]:
        return op.run(op.step.body, dict(zip(op.captured, values, strict=True)))

    def as_differentiated(eqn: Any) -> Any:
        is_checkpoint = eqn.primitive is op.step.origin.primitive
        return eqn.replace(params={**eqn.params, "differentiated": True}) if is_checkpoint else eqn

    traced, shapes = jax.make_jaxpr(recompute, return_shape=True)(values)
    jaxpr, consts = open_jaxpr(traced)
    jaxpr = jaxpr.replace(eqns=[as_differentiated(eqn) for eqn in jaxpr.eqns])
    arrays = jax.core.eval_jaxpr(jaxpr, consts, *jax.tree.leaves(values))
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays)


def _call_sharded(op: Op[Any], values: Sequence[Value], wrap: Callable[[Any], Any]) -> list[Value]:
    """Passes each operand as `(data, scales)`. Results leave dequantized, as shards' scales may differ."""

    def body(*operands: tuple[Any, Any]) -> tuple[Any, ...]:
        inputs = [Value(data, scales) for data, scales in operands]
        return tuple(_wide(op.call(op.step.body, *inputs)))

    operands = [(x.data, x.scales) if x.has_scalar_scales else (x.wide, None) for x in values]
    return _plain(wrap(body)(*operands))


def _shard_map(op: Op[ShardMap], *values: Value) -> list[Value]:
    wrap = functools.partial(
        jax.shard_map,
        mesh=op.params["mesh"],
        in_specs=tuple((spec, jax.P()) for spec in op.params["in_specs"]),
        out_specs=tuple(op.params["out_specs"]),
        axis_names=op.params["newly_manual_axes"],
        check_vma=op.params["check_vma"],
    )
    return _call_sharded(op, values, wrap)


def _sharded_jit(op: Op[ShardedJit], *values: Value) -> list[Value]:
    def given(sharding: Any) -> Any:
        return sharding if isinstance(sharding, jax.sharding.Sharding) else None

    wrap = functools.partial(
        jax.jit,
        in_shardings=tuple((given(sharding), None) for sharding in op.params["in_shardings"]),
        out_shardings=tuple(map(given, op.params["out_shardings"])),
    )
    return _call_sharded(op, values, wrap)


def _annotated(op: Op[Annotated], *values: Value) -> list[Value]:
    arrays = _wide(values)
    body = jax.make_jaxpr(lambda *arrays: _wide(op.call(op.step.body, *_plain(arrays))))(*arrays)
    return _plain(op.bind(*arrays, jaxpr=body))


CALL_RULES: dict[type[Step], Rule] = {
    Annotated: _annotated,
    Scan: _scan,
    While: _while,
    Cond: _cond,
    Checkpoint: _checkpoint,
    ShardMap: _shard_map,
    ShardedJit: _sharded_jit,
}
