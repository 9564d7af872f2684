"""4-bit codes, two to a byte along the last axis. The first of a pair is in the low half."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .blocks import split_blocks


def pack(codes: jax.Array) -> jax.Array:
    pairs = split_blocks(codes.astype(jnp.uint8), 2)
    if pairs.shape[-1] == 1:
        return pairs[..., 0]
    return pairs[..., 0] | (pairs[..., 1] << np.uint8(4))


def unpack(data: jax.Array) -> jax.Array:
    """The codes, as int32."""
    shifts = lax.broadcasted_iota(jnp.int32, (*(1,) * data.ndim, 2), data.ndim) * 4
    return ((data.astype(jnp.int32)[..., None] >> shifts) & 15).reshape(*data.shape[:-1], 2 * data.shape[-1])
