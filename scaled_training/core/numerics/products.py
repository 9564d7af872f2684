"""Matmuls and convolutions on narrow data, as each platform runs them. Sums are float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..xla import scheduling
from . import rounding

# The user's product, called as `product(a, b, result_dtype, precision)`.
Product = Callable[..., jax.Array]
# By default, Hopper keeps an FP8 GEMM's running sum in far fewer bits than float32's, and a float32 operand in 11.
HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)


def matmul(product: Product, a: jax.Array, b: jax.Array, dtype: Any, numbers: Any) -> jax.Array:
    if a.dtype == jnp.float16:
        # XLA writes a product with a vector as multiplications, and would skip the casts before those.
        terms, batch = (math.prod(a.shape[axis] for axis in axes) for axes, _ in numbers)
        if terms == 1 or batch * terms in (a.size, b.size):
            a, b = scheduling.kept_rounded(a), scheduling.kept_rounded(b)
        return product(a, b, dtype)

    def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        if a.dtype.itemsize == 1:
            return product(rounding.decode(a), rounding.decode(b), jnp.float32).astype(dtype)
        # On exact float32 copies: XLA compiles bfloat16 matmuls in layouts that it then can't run.
        return product(a, b, jnp.float32, lax.DotAlgorithmPreset.F32_F32_F32).astype(dtype)

    def native(a: jax.Array, b: jax.Array) -> jax.Array:
        if a.dtype.itemsize == 2:
            return product(a, b, dtype)
        return scheduling.row_major(product(scheduling.row_major(a), scheduling.row_major(b), dtype, HIGHEST))

    return lax.platform_dependent(a, b, cpu=on_cpu, default=native)


def convolve(product: Product, a: jax.Array, b: jax.Array, dtype: Any, numbers: Any, is_forward: bool) -> list[Any]:
    """The result's data, and any scale that it has beyond its operands'.

    A convolution has one type for its operands and its result, or it runs in float32. bfloat16 holds 8-bit values.
    """
    if a.dtype.itemsize == 1:
        a, b = (rounding.decode(x).astype(jnp.bfloat16) for x in (a, b))
    if dtype != jnp.float16:
        return [product(a, b, dtype)]
    # Float16 data is below 2^16. To keep any sum of products there too, the operands give up range, a kernel first.
    room = 15 - math.ceil(math.log2(math.prod(b.shape[axis] for axis in numbers.rhs_spec[1:])))
    lhs_room = max(room, room // 2) if is_forward else room // 2
    shifts = [np.float32(2.0 ** (14 - bits)) for bits in (lhs_room, room - lhs_room)]
    a, b = ((x.astype(jnp.float32) / shift).astype(jnp.float16) for x, shift in zip((a, b), shifts, strict=True))
    return [product(a, b, dtype), shifts[0] * shifts[1]]
