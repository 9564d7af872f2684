"""Random bits for stochastic rounding, from a hash of a seed and each element's global index.

Runs repeat exactly and don't depend on sharding, and the hash fuses into its consumer.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .scheduling import barrier, pinned

_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_STEP_STRIDE = np.uint32(0x632BE5AB)
_TENSOR_STRIDE = np.uint32(0x2545F491)


def _mix(x: jax.Array) -> jax.Array:
    # The multipliers are those of Chris Wellons's low-bias 32-bit hash.
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * np.uint32(0x846CA68B)


def step_seed(step: jax.typing.ArrayLike) -> jax.Array:
    return jnp.asarray(step).astype(jnp.uint32) * _STEP_STRIDE


def leaf_salt(name: str) -> np.uint32:
    """Added to a step's seed, so that no two tensors share their noise."""
    return np.uint32(zlib.crc32(name.encode()))


def seeds(step: jax.typing.ArrayLike, name: str, evenly: bool = False) -> Iterator[jax.Array]:
    """A seed for each tensor of a named tree, in turn.

    Each is made from the one before. With no constant of its own, one compiled kernel serves all tensors of a shape.

    With `evenly`, a seed is a pair, and each entry's noise advances by the golden ratio at each step. A slow, steady
    change then rounds to the next value at regular intervals, and its error stays near one step of the grid.
    """
    seed, stride = step_seed(step) + leaf_salt(name), np.asarray(_TENSOR_STRIDE)
    if evenly:
        phase = jnp.asarray(step).astype(jnp.uint32) * _GOLDEN_RATIO
        seed, stride = phase * np.uint32([0, 1]) + leaf_salt(name), stride * np.uint32([1, 0])
    while True:
        (seed,) = barrier([pinned(seed + stride)])
        yield seed


def content_noise(x: jax.Array, context: jax.Array) -> jax.Array:
    """Noise for float32 x where no step is known. It changes with the entry, and with a float32 `context` around it."""
    own, around = (lax.bitcast_convert_type(each, jnp.uint32) for each in (x, context))
    return _mix(_counter(x.shape) + _mix(own) + around * _STEP_STRIDE)


def noise_bits(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """uint32 of `shape`. The upper bits are the well-mixed ones."""
    return _mix(_counter(shape) + seed[0]) + seed[1] if jnp.ndim(seed) else _mix(_counter(shape) + seed)


def _counter(shape: tuple[int, ...]) -> jax.Array:
    counter, stride = jnp.zeros(shape, jnp.uint32), int(_GOLDEN_RATIO)
    for axis in reversed(range(len(shape))):
        counter = counter + lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
        stride = stride * shape[axis] % 2**32
    return counter
