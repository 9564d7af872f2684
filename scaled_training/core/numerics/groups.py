"""The groups of a `ragged_dot`: runs of consecutive rows, which may leave the last rows unused."""

from __future__ import annotations

import jax
import jax.numpy as jnp


def group_of_rows(sizes: jax.Array, rows: int) -> jax.Array:
    """Past the last group, it is the number of groups."""
    return jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(rows), side="right", method="compare_all")


def without_unused_rows(x: jax.Array, sizes: jax.Array, axis: int) -> jax.Array:
    """With zeros in them. They may hold anything, and would otherwise set scales."""
    is_used = jnp.arange(x.shape[axis]) < jnp.sum(sizes)
    return jnp.where(jnp.expand_dims(is_used, [each for each in range(x.ndim) if each != axis]), x, 0)
