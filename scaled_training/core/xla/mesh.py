"""What an array's type says about its place on a device mesh."""

from __future__ import annotations

import math
from typing import Any

import jax
from jax import lax


def explicit_spec(x: jax.Array) -> list[Any]:
    """The mesh axes that each dimension is explicitly sharded over, or None."""
    spec = list(jax.typeof(x).sharding.spec)
    return spec + [None] * (x.ndim - len(spec))


def shard_like(x: jax.Array, like: jax.Array) -> jax.Array:
    return x if explicit_spec(x) == explicit_spec(like) else jax.sharding.reshard(x, jax.typeof(like).sharding)


def unsharded(x: jax.Array) -> jax.Array:
    return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P())) if any(explicit_spec(x)) else x


def shard_count(axes: Any, mesh: Any = None) -> int:
    """How many pieces one entry of a `PartitionSpec` cuts a dimension into."""
    if axes is None:
        return 1
    sizes = (mesh or jax.sharding.get_abstract_mesh()).shape
    return math.prod(sizes.get(axis, 1) for axis in (axes if isinstance(axes, tuple) else (axes,)))


def varying_axes(x: jax.Array) -> tuple[Any, ...]:
    """Inside `shard_map`, the mesh axes along which x may differ between devices."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying, key=str))


def vary_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """Gives x the varying axes of `like`, as primitives inside `shard_map` demand of their operands."""
    missing = tuple(axis for axis in varying_axes(like) if axis not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x
