"""Computes something large a few positions at a time, forward and backward."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def map_chunks(fn: Callable[..., Any], *arrays: jax.Array, most: int) -> Any:
    """`fn(index, *chunks)` on up to `most` chunks of `(batch, length, ...)` arrays, with its results joined.

    The backward pass computes each chunk again, so what `fn` makes along the way exists for one chunk at a time.
    The batch axis stays whole, as it may be spread over devices.
    """
    if most <= 1:
        return fn(0, *arrays)
    length = arrays[0].shape[1]
    size = 2 * math.ceil(length / most / 2)  # cuDNN's attention takes only even lengths.

    def cut(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :length]

    recomputed = jax.checkpoint(lambda chunks: fn(*chunks), prevent_cse=False)
    return jax.tree.map(join, jax.lax.map(recomputed, (jnp.arange(math.ceil(length / size)), *map(cut, arrays))))
