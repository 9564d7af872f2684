"""Random bits for stochastic rounding, from a hash of a seed and each element's global index.

Runs repeat exactly and don't depend on sharding, and the hash fuses into its consumer.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..xla.scheduling import barrier, pinned

_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_STEP_STRIDE = np.uint32(0x632BE5AB)
_TENSOR_STRIDE = 0x2545F491


def _mix(x: jax.Array) -> jax.Array:
    # The multipliers are those of Chris Wellons's low-bias 32-bit hash.
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * np.uint32(0x846CA68B)


def step_seed(step: jax.typing.ArrayLike) -> jax.Array:
    return jnp.asarray(step).astype(jnp.uint32) * _STEP_STRIDE


def leaf_salt(name: str) -> np.uint32:
    """Added to a step's seed, so that no two tensors share their noise."""
    return np.uint32(zlib.crc32(name.encode()))


def seeds(step: jax.typing.ArrayLike, name: str) -> Iterator[jax.Array]:
    """A seed for each tensor of a named tree, in turn.

    Each tensor's own number reaches its kernel as an operand. So one compiled kernel serves all tensors of a shape.
    """
    seed = step_seed(step) + leaf_salt(name)
    for index in itertools.count(1):
        (offset,) = barrier([np.uint32(index * _TENSOR_STRIDE % 2**32)])
        yield pinned(seed + offset)


def content_noise(x: jax.Array, context: jax.Array) -> jax.Array:
    """Noise for float32 x where no step is known. It changes with the entry, and with a float32 `context` around it.

    Only their upper halves count, so that a sum in another order, as on another chip, seldom changes it.
    """
    own, around = (lax.bitcast_convert_type(each, jnp.uint32) >> 16 for each in (x, context))
    return noise_bits((own + around * _STEP_STRIDE) * _TENSOR_STRIDE, x.shape)


def uniform(noise: jax.Array) -> jax.Array:
    """float32 from 0 up to, but not including, 1."""
    return (noise >> 8).astype(jnp.int32).astype(jnp.float32) * np.float32(2.0**-24)


def noise_bits(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """uint32 of `shape`. The upper bits are the well-mixed ones."""
    # The hash is of `index * _GOLDEN_RATIO + seed`. XLA would compute the index once for all tensors of a shape, and
    # merge their kernels. So the rows are counted from the seed, and the last line takes that offset out again.
    index, offset = jnp.broadcast_to(seed, shape), 1
    for axis, length in enumerate(shape):
        stride = length if axis else 1
        index = index * np.uint32(stride) + lax.broadcasted_iota(jnp.uint32, shape, axis)
        offset *= stride
    return _mix(index * _GOLDEN_RATIO + jnp.asarray(seed) * np.uint32((1 - offset * int(_GOLDEN_RATIO)) % 2**32))
