"""Any `dot_general` as a batch of matrices, for the matmuls that quantize their own operands."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import hadamard


def free_axes(x: jax.Array, contracting: Sequence[int], batch: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in (*contracting, *batch)]


def merged(x: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """x with one axis for each group of its axes."""
    order = [axis for group in groups for axis in group]
    return x.transpose(order).reshape([math.prod(x.shape[axis] for axis in group) for group in groups])


def padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """With zeros, which add nothing to a sum."""
    if x.shape[axis] % multiple == 0:
        return x
    return jnp.pad(x, [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)])


def signed_hadamard(size: int) -> np.ndarray:
    """Entries of 1 and -1, in orthogonal rows. The signs are the same at every step, as in Transformer Engine."""
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))
    return (signs * hadamard(size)).astype(np.float32)
