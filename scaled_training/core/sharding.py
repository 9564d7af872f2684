"""Where a `ScaledArray`'s scale lives, given where its data does."""

from __future__ import annotations

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .scaled_array import ScaledArray, is_quantized, is_scaled
from .xla.mesh import shard_count


def shardings(tree: Any, array_shardings: Any) -> Any:
    """Turns shardings written for plain arrays into ones for a tree that holds `ScaledArray`s.

    Data takes the array's sharding. Block scales follow it, and are replicated along an axis that
    doesn't divide; a per-tensor scale is replicated.

        jax.device_put(params, st.shardings(params, NamedSharding(mesh, P("model"))))

    The result also fits the same tree inside `autoscale`, where its arrays are plain.

    Args:
      tree: arrays and `ScaledArray`s, concrete or from `jax.eval_shape`.
      array_shardings: `NamedSharding`s or `PartitionSpec`s, as a prefix of `st.asarray(tree)`.
    """

    def for_subtree(sharding: Any, subtree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf_sharding(leaf, sharding), subtree, is_leaf=is_quantized)

    return jax.tree.map(for_subtree, array_shardings, tree, is_leaf=is_scaled)


def leaf_sharding(leaf: Any, sharding: Any) -> Any:
    if not is_quantized(leaf):
        return sharding
    if not is_scaled(leaf):  # a `Moment`
        return jax.tree.map(lambda x: fitting(sharding, x.shape), leaf)
    if is_scaled(sharding):
        sharding = sharding.data
    if isinstance(sharding, PartitionSpec):
        return ScaledArray.of(leaf.layout, *_specs(leaf, sharding, None))
    if isinstance(sharding, NamedSharding):
        specs = _specs(leaf, sharding.spec, sharding.mesh)
        return ScaledArray.of(leaf.layout, *(sharding.update(spec=spec) for spec in specs))
    return ScaledArray.of(leaf.layout, *(sharding for _ in leaf.parts()))


def fitting(sharding: Any, shape: tuple[int, ...]) -> Any:
    """The sharding or spec, but whole along the axes of this shape that it doesn't divide."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_dividing(sharding.spec, shape, sharding.mesh))
    return _dividing(sharding, shape, None) if isinstance(sharding, PartitionSpec) else sharding


def _dividing(spec: PartitionSpec, shape: tuple[int, ...], mesh: Any) -> PartitionSpec:
    pairs = zip(spec, shape, strict=False)
    return PartitionSpec(*(None if length % shard_count(axes, mesh) else axes for axes, length in pairs))


def _specs(x: ScaledArray, spec: PartitionSpec, mesh: Any) -> list[PartitionSpec]:
    """For each part. A part with a value for each block or pair is whole along an axis where shards cut those."""

    def for_groups(group: tuple[int, ...], ndim: int) -> PartitionSpec:
        sizes = (1,) * (x.ndim - len(group)) + group
        axes = zip(spec, sizes, x.shape[:ndim], strict=False)
        return PartitionSpec(*(None if size > 1 and n % (size * shard_count(a, mesh)) else a for a, size, n in axes))

    data = for_groups((2,), x.ndim) if x.format.bits == 4 else spec
    outer = [for_groups((), x.outer_scale.ndim)] if x.layout.has_outer_scale else []
    return [data, for_groups(x.format.block, x.raw_scale.ndim), *outer]


def mesh_sharding(x: Any) -> NamedSharding | None:
    """The sharding of a concrete array, or of a `ScaledArray`'s data, that lives on a mesh."""
    x = x.data if is_scaled(x) else x
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
        return None
    return x.sharding if isinstance(x.sharding, NamedSharding) else None


def any_mesh_sharding(tree: Any) -> NamedSharding | None:
    return next(filter(None, map(mesh_sharding, jax.tree.leaves(tree))), None)


def replicated_like(tree: Any, scalar: jax.Array) -> jax.Array:
    """The scalar, on each device of the mesh that the tree is on, if any."""
    sharding = any_mesh_sharding(tree)
    return scalar if sharding is None else jax.device_put(scalar, NamedSharding(sharding.mesh, jax.P()))
