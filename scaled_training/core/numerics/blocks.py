"""Blocks of consecutive entries, along one axis or two. The last block may be short."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ..xla.mesh import explicit_spec, shard_count, shard_like


def block_count(length: int, block_size: int) -> int:
    return -(-length // block_size)


def block_counts(shape: tuple[int, ...], block: Sequence[int]) -> tuple[int, ...]:
    """The shape of the scales, for blocks over the last axes."""
    return (*shape[: -len(block)], *map(block_count, shape[-len(block) :], block))


def split_blocks(x: jax.Array, block_size: int, axis: int = -1) -> jax.Array:
    """Replaces `axis` by two: the blocks, and their entries. Pads the last block with zeros."""
    axis %= x.ndim
    length, spec = x.shape[axis], explicit_spec(x)
    if length % (block_size * shard_count(spec[axis])) and spec[axis] is not None:
        spec[axis] = None  # a block would straddle two devices
        x = jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P(*spec)))
    block_size = max(1, min(block_size, length))
    count = block_count(length, block_size)
    if count * block_size != length:
        x = jnp.pad(x, [(0, count * block_size - length if i == axis else 0) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], count, block_size, *x.shape[axis + 1 :])


def spread_blocks(per_block: jax.Array, block: Sequence[int], axes: Sequence[int], like: jax.Array) -> jax.Array:
    """Repeats each block's value over its entries, so that it broadcasts against `like` and is sharded as that is."""
    spread = per_block
    for size, axis in zip(block, axes, strict=True):
        if per_block.shape[axis] != 1:
            spread = repeat(spread, size, axis, like.shape[axis])
    return spread if spread is per_block or spread.shape != like.shape else shard_like(spread, like)


def repeat(x: jax.Array, times: int, axis: int, length: int) -> jax.Array:
    """Each entry `times` times along the axis, up to `length` entries."""
    shape = x.shape
    x = jnp.expand_dims(x, axis + 1)
    x = jax.lax.broadcast_in_dim(x, (*shape[: axis + 1], times, *shape[axis + 1 :]), tuple(range(x.ndim)))
    x = x.reshape(*shape[:axis], shape[axis] * times, *shape[axis + 1 :])
    return x if x.shape[axis] == length else jax.lax.slice_in_dim(x, 0, length, axis=axis)
