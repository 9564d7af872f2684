"""Reshapes a block scale, or packed 4-bit data, so that its parameter's `PartitionSpec` fits it.

Such a part has the parameter's shape, but for a shorter last axis: 64 x 64 entries have 64 x 2 scales, which four
devices can't split by columns. So neighbouring rows are folded into the columns, here to 16 x 8. Each shard still
holds its own blocks' scales. The result depends on the shapes alone, so a checkpoint opens on any mesh.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..xla.mesh import explicit_spec

_ALWAYS = 8  # Up to this many shards on an axis always fit, by padding if need be.
_AT_MOST = 1024  # Nothing is folded for the sake of more shards than this, or of shorter ones than the next.
_SHORTEST = 4


def _halvings(length: int) -> int:
    """The largest power of two that divides the length."""
    return length & -length


class Fold(NamedTuple):
    """Each `factor` neighbours along `axis` move into the last axis, which then gets `padding` zeros."""

    axis: int = -1
    factor: int = 1
    padding: int = 0

    @classmethod
    def plan(cls, shape: tuple[int, ...], parameter: tuple[int, ...]) -> Fold:
        """Folds until the last axis splits as the parameter's does, or as finely as the axis that gives."""
        if shape == parameter or 0 in shape:
            return cls()
        axis = max(range(-len(shape), -1), key=lambda axis: _halvings(shape[axis]), default=-1)
        spare = _halvings(shape[axis]) if axis != -1 else 1
        wanted = min(_halvings(parameter[-1]), _AT_MOST, max(_ALWAYS, parameter[-1] // _SHORTEST))
        factor = 1
        while (has := _halvings(shape[-1] * factor)) < wanted and spare // (2 * factor) >= max(_ALWAYS, 2 * has):
            factor *= 2
        multiple = math.gcd(parameter[-1], math.lcm(*range(1, _ALWAYS + 1)))
        return cls(axis, factor, -shape[-1] * factor % multiple)

    def unfolded_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self == Fold():
            return shape
        lengths = list(shape)
        lengths[-1] = (lengths[-1] - self.padding) // self.factor
        lengths[self.axis] *= self.factor
        return tuple(lengths)

    def fold(self, x: jax.Array) -> jax.Array:
        if self.factor > 1:
            x, axis = _with_whole_rows(x), self.axis % x.ndim
            grouped = x.reshape(*x.shape[:axis], -1, self.factor, *x.shape[axis + 1 :])
            x = jax.lax.collapse(jnp.moveaxis(grouped, axis + 1, -1), x.ndim - 1)
        if self.padding:
            x = jnp.pad(_with_whole_rows(x), [(0, 0)] * (x.ndim - 1) + [(0, self.padding)])
        return x

    def unfold(self, x: jax.Array) -> jax.Array:
        if self.padding:
            x = _with_whole_rows(x)[..., : -self.padding]
        if self.factor > 1:
            x, axis = _with_whole_rows(x), self.axis % x.ndim
            grouped = x.reshape(*x.shape[:-1], -1, self.factor)
            x = jax.lax.collapse(jnp.moveaxis(grouped, -1, axis + 1), axis, axis + 2)
        return x


def _with_whole_rows(x: jax.Array) -> jax.Array:
    """Explicit mode has no type for a last axis whose shards are uneven."""
    *leading, last = explicit_spec(x)
    return x if last is None else jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P(*leading, None)))
