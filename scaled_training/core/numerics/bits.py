"""The bits of a float32."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

EXPONENT_MASK = 0x7F800000
MANTISSA_BITS = 23


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def constant_bits(value: float | np.floating) -> int:
    return int(np.float32(value).view(np.int32))
