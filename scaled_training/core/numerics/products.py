"""Matmuls and convolutions on quantized data, as each platform runs them. Sums are float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..formats import Format
from ..hardware import CHIPS
from ..xla import chips, scheduling
from . import rounding

# The user's matmul or convolution, called as `product(a, b, result_dtype, precision, **other_changed_params)`.
Product = Callable[..., jax.Array]
# By default, a GPU multiplies 11 bits of a float32 operand, and a TPU 8.
HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
# No longer axis is taken to be split into single entries, however many devices there are.
_FINEST_SPLIT = 512


def matmul(
    product: Product, a: jax.Array, b: jax.Array, dtype: Any, numbers: Any, is_ragged: bool = False
) -> jax.Array:
    """The product of float16, bfloat16 or FP8 data. The two are a pair that some GEMM takes."""
    if a.dtype == jnp.float16:
        if 1 in _sides(a, b, numbers):
            # XLA writes a matmul with a vector as multiplications, and would skip the casts before those.
            a, b = scheduling.committed_cast(a), scheduling.committed_cast(b)
        return scheduling.finished(_float16_product(product, a, b, dtype))

    def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        if a.dtype.itemsize == 1:
            return scheduling.finished(product(rounding.decode(a), rounding.decode(b), jnp.float32)).astype(dtype)
        if chips.cpu_multiplies_bfloat16():
            return scheduling.finished(product(a, b, dtype))
        of_exact_copies = product(a, b, jnp.float32, lax.DotAlgorithmPreset.F32_F32_F32)
        return scheduling.finished(of_exact_copies).astype(dtype)

    def on_accelerator(a: jax.Array, b: jax.Array) -> jax.Array:
        if a.dtype.itemsize == 1:
            return _fp8_matmul(product, a, b, dtype, numbers, is_ragged)
        return product(a, b, dtype)

    return lax.platform_dependent(a, b, cpu=on_cpu, default=on_accelerator)


def _sides(a: jax.Array, b: jax.Array, numbers: Any) -> tuple[int, int, int]:
    """A matmul's rows, its columns, and the terms of each sum."""
    contracting, batch = numbers

    def free(x: jax.Array, side: int) -> int:
        return math.prod(size for axis, size in enumerate(x.shape) if axis not in (*contracting[side], *batch[side]))

    return free(a, 0), free(b, 1), math.prod(a.shape[axis] for axis in contracting[0])


def _float16_product(product: Product, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    def as_it_is(a: jax.Array, b: jax.Array) -> jax.Array:
        return product(a, b, dtype)

    def in_three_passes(a: jax.Array, b: jax.Array) -> jax.Array:
        # A TPU has no float16 unit, and its one pass in bfloat16 would drop three of each operand's bits.
        a, b = (scheduling.committed_cast(x).astype(jnp.float32) for x in (a, b))
        return product(a, b, jnp.float32, (lax.Precision.HIGH, lax.Precision.HIGH)).astype(dtype)

    return chips.specialize(as_it_is, {lambda target: target.platform == "tpu": in_three_passes}, a, b)


def _fp8_matmul(product: Product, a: jax.Array, b: jax.Array, dtype: Any, numbers: Any, is_ragged: bool) -> jax.Array:
    """Before Blackwell, NVIDIA's FP8 units keep a running sum in far fewer bits than float32 has.

    cuBLASLt moves that sum into a float32 one as it goes. XLA's Triton kernels don't, whatever the precision, and only
    naming the algorithm keeps a matmul from them. Where that can't be named, bfloat16 holds the same values.
    """
    shorter_side = min(_sides(a, b, numbers)[:2])
    formats = Format(a.dtype), Format(b.dtype)

    def is_refused(target: chips.Target) -> bool:
        if target.platform != "cuda":  # XLA widens for an older chip, but only a type that the platform knows
            known = [chip for chip in CHIPS if chip.platform == target.platform]
            return not any(all(map(chip.multiplies, formats)) for chip in known)
        may_be_vector = shorter_side <= min(target.devices, _FINEST_SPLIT)  # on one device, once it is sharded
        return may_be_vector or not all(target.card.has_kernel(format, is_ragged) for format in formats)

    def in_cublas(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = scheduling.row_major(a), scheduling.row_major(b)
        if is_ragged:
            return scheduling.row_major(product(a, b, dtype, HIGHEST))
        a, b, moved = _contracted_alike(a, b, numbers)
        algorithm = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32
        return scheduling.row_major(product(a, b, dtype, algorithm, dimension_numbers=moved))

    def as_it_is(a: jax.Array, b: jax.Array) -> jax.Array:
        return product(scheduling.committed_cast(a), scheduling.committed_cast(b), dtype)

    def in_bfloat16(a: jax.Array, b: jax.Array) -> jax.Array:
        # XLA may still find an FP8 GEMM behind these casts. That one heeds the precision.
        return product(*(scheduling.committed_cast(x).astype(jnp.bfloat16) for x in (a, b)), dtype, HIGHEST)

    exceptions = {is_refused: in_bfloat16, lambda target: target.platform != "cuda": as_it_is}
    return chips.specialize(in_cublas, exceptions, a, b)


def _contracted_alike(a: jax.Array, b: jax.Array, numbers: Any) -> tuple[jax.Array, jax.Array, Any]:
    """Where one operand is summed along its last axis, the other is transposed to be so too, as the GEMM needs anyway.

    In a program for several devices, XLA drops the algorithm of whatever it can write as a plain `(m, k) @ (k, n)`.
    Other matmuls are left alone, or a sharded weight would be gathered once in each of its two layouts.
    """
    operands, contracting, batch = [a, b], list(numbers[0]), list(numbers[1])
    is_last = [_is_summed_last(x, axes) for x, axes in zip(operands, contracting, strict=True)]
    is_matrix = sum(size > 1 for size in a.shape) <= 2
    if is_last[0] == is_last[1] or not is_matrix:
        return a, b, numbers
    side = is_last.index(False)
    x, summed = operands[side], contracting[side]
    order = [axis for axis in range(x.ndim) if axis not in summed] + list(summed)
    operands[side] = scheduling.committed_cast(x.transpose(order))  # or XLA may merge the transpose back in
    contracting[side], batch[side] = (tuple(map(order.index, axes)) for axes in (summed, batch[side]))
    return operands[0], operands[1], (tuple(contracting), tuple(batch))


def _is_summed_last(x: jax.Array, contracting: Sequence[int]) -> bool:
    long_axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    return bool(long_axes) and long_axes[-1] in contracting


def convolve(product: Product, a: jax.Array, b: jax.Array, dtype: Any, numbers: Any, is_forward: bool) -> list[Any]:
    """The result's data, and any scale that it has beyond its operands'.

    A convolution has one type for its operands and its result, or it runs in float32.
    """
    if dtype != jnp.float16:
        return [product(a, b, dtype)]
    # Float16 data is below 2^16. To keep any sum of products there too, the operands give up range, a kernel first.
    room = 15 - math.ceil(math.log2(math.prod(b.shape[axis] for axis in numbers.rhs_spec[1:])))
    lhs_room = max(room, room // 2) if is_forward else room // 2
    shifts = [np.float32(2.0 ** (14 - bits)) for bits in (lhs_room, room - lhs_room)]
    a, b = ((x.astype(jnp.float32) / shift).astype(jnp.float16) for x, shift in zip((a, b), shifts, strict=True))
    return [_float16_product(product, a, b, dtype), shifts[0] * shifts[1]]
