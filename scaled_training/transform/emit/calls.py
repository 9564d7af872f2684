"""Loops, branches, rematerialization, and calls that carry shardings. Other calls are inlined by the trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..compat import open_jaxpr
from .operation import Op, Value


def _wide(values: Sequence[Value]) -> list[Any]:
    return [value.wide for value in values]


def _scan(op: Op, *values: Value) -> list[Value]:
    """Slices enter and leave as they are held. Carries are true values: rounding one would swallow its increments."""
    (body,), carries = op.step.programs, op.params["carries"]
    xs = [
        Value(x.wide) if x.layout.block_size and x.data.ndim == len(x.layout.format(x.data).block) else x
        for x in values[carries:]
    ]
    leaves, treedef = jax.tree.flatten(xs)

    def iterate(carry: list[Any], inputs: tuple[list[Any], Any]) -> tuple[list[Any], list[Value]]:
        sliced = [whole if part is None else part for whole, part in zip(leaves, inputs[0], strict=True)]
        with op.observer.iterating(inputs[1]):
            results = op.call(body, *map(Value, carry), *jax.tree.unflatten(treedef, sliced))
        return _wide(results[:carries]), results[carries:]

    options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
    indices = jnp.arange(options["length"]) if op.observer.counts(op.step) else None
    final, ys = lax.scan(
        iterate, _wide(values[:carries]), ([x if x.ndim else None for x in leaves], indices), **options
    )
    return [*map(Value, final), *ys]


def _while(op: Op, *values: Value) -> list[Value]:
    condition, body = op.step.programs

    def goes_on(carry: list[Any]) -> Any:
        return op.call(condition, *map(Value, carry))[0].data

    def iterate(carry: list[Any]) -> list[Any]:
        results = _wide(op.call(body, *map(Value, carry)))
        if not condition.outputs[0].shape:
            return results
        active = goes_on(carry)  # under `vmap`, the lanes that have finished keep their values
        return [
            lax.select(lax.broadcast_in_dim(active, old.shape, range(active.ndim)), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    return list(map(Value, lax.while_loop(lambda carry: jnp.any(goes_on(carry)), iterate, _wide(values))))


def _cond(op: Op, index: Value, *values: Value) -> list[Value]:
    branches = [lambda program=program: _wide(op.call(program, *values)) for program in op.step.programs]
    if op.params.get("branches_platforms") is None:
        return list(map(Value, lax.switch(index.data, branches)))
    pairs = zip(op.params["branches_platforms"], branches, strict=True)
    return list(map(Value, lax.platform_dependent(**{name: b for names, b in pairs for name in names or ("default",)})))


def _remat(op: Op) -> list[Value]:
    """The backward half of `jax.checkpoint`. Its `differentiated` flag keeps XLA from reusing the forward values."""
    prevent_cse, values = op.params["prevent_cse"], list(op.captured.values())
    recompute = jax.checkpoint(
        lambda values: op.run(op.step.programs[0], dict(zip(op.captured, values, strict=True))),
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
    )
    traced, shapes = jax.make_jaxpr(recompute, return_shape=True)(values)
    jaxpr, consts = open_jaxpr(traced)
    eqns = [
        eqn.replace(params={**eqn.params, "differentiated": True}) if eqn.primitive.name == op.step.name else eqn
        for eqn in jaxpr.eqns
    ]
    arrays = jax.core.eval_jaxpr(jaxpr.replace(eqns=eqns), consts, *jax.tree.leaves(values))
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays)


def _call_sharded(op: Op, values: Sequence[Value], wrap: Callable[[Any], Any]) -> list[Value]:
    """Passes each operand as `(data, scales)`. Results leave as true values, as shards' scales may differ."""

    def body(*parts: tuple[Any, Any]) -> tuple[Any, ...]:
        return tuple(_wide(op.call(op.step.programs[0], *(Value(*part) for part in parts))))

    operands = [(x.data, x.scales) if x.has_scalar_scales else (x.wide, None) for x in values]
    return list(map(Value, wrap(body)(*operands)))


def _shard_map(op: Op, *values: Value) -> list[Value]:
    wrap = functools.partial(
        jax.shard_map,
        mesh=op.params["mesh"],
        in_specs=tuple((spec, jax.P()) for spec in op.params["in_specs"]),
        out_specs=tuple(op.params["out_specs"]),
        axis_names=op.params["newly_manual_axes"],
        check_vma=op.params["check_vma"],
    )
    return _call_sharded(op, values, wrap)


def _jit(op: Op, *values: Value) -> list[Value]:
    def given(sharding: Any) -> Any:
        return sharding if isinstance(sharding, jax.sharding.Sharding) else None

    wrap = functools.partial(
        jax.jit,
        in_shardings=tuple((given(sharding), None) for sharding in op.params["in_shardings"]),
        out_shardings=tuple(map(given, op.params["out_shardings"])),
    )
    return _call_sharded(op, values, wrap)


CALLS: Any = {"scan": _scan, "while": _while, "cond": _cond, "remat2": _remat, "shard_map": _shard_map, "jit": _jit}
