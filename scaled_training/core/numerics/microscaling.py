"""Matmuls and convolutions on operands of 8 or 4 bits, in blocks along the contraction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..formats import Format
from ..xla import chips, scheduling
from ..xla.mesh import explicit_spec, vary_like
from . import noise, rounding, scaling
from .blocks import block_count, repeat, spread_blocks
from .matrices import free_axes, merged, padded, signed_hadamard

_MXFP8, _NVFP4 = Format("e4m3", 32), Format("e2m1", 16, scale="e4m3")


class Blocks(NamedTuple):
    """The quantized values as float32, the blocks' scales, and their product, which bfloat16 holds exactly.

    The values are that product times any `outer` scale.
    """

    values: jax.Array
    scales: jax.Array
    product: jax.Array
    outer: tuple[jax.Array, ...]


# Quantizes the left (0) or right (1) operand. The axes are a free one, for blocks with rows, and the contraction.
Quantize = Callable[[int, jax.Array, tuple[int, int]], Blocks]


@jax.jit(static_argnames=("format", "axes", "stochastic"))
def round_blocks(x: jax.Array, format: Format, axes: tuple[int, ...], stochastic: bool = False) -> Blocks:
    axes = axes[-len(format.block) :]
    fitted, scales, outer = scaling.fit_blocks(x, format, axes, may_clip=not stochastic)
    spread = spread_blocks(scales, format.block, axes, x)
    if stochastic:
        values = rounding.round_stochastic(fitted, format, noise.content_noise(x, math.prod(outer, start=spread)))
    else:
        values = rounding.round_nearest(fitted, format)
    return Blocks(values, scales, (values * spread).astype(jnp.bfloat16), outer)


def convolution_operands(a: jax.Array, b: jax.Array, quantize: Quantize, params: Any) -> tuple[Blocks, Blocks]:
    """Blocks run along the input features of one group. XLA has no block-scaled convolution."""
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    batch, axis = numbers.lhs_spec[:2]
    grouped = a.reshape(*a.shape[:axis], groups, -1, *a.shape[axis + 1 :]) if groups > 1 else a
    lhs = quantize(0, grouped, (batch + (groups > 1 and batch > axis), axis + (groups > 1)))
    return lhs._replace(product=lhs.product.reshape(a.shape)), quantize(1, b, tuple(numbers.rhs_spec[:2]))


def ragged_operands(a: jax.Array, b: jax.Array, quantize: Quantize, numbers: Any) -> list[Blocks]:
    """Blocks run along the last contracted axis. No Hadamard transform is made: it would mix the groups."""
    axes = [
        (max(set(range(x.ndim)) - {summed[-1]}, default=0), summed[-1])
        for x, summed in zip((a, b), numbers[0], strict=True)
    ]
    return [quantize(0, a, axes[0]), quantize(1, b, axes[1])]


def matmul(
    a: jax.Array, b: jax.Array, quantize: Quantize, numbers: Any, formats: Sequence[Format], mixed: int, result: Any
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """`dot_general` of float32 operands, and their outer scales. Its type is that of the abstract `result`.

    If `mixed` is not 0, groups of that many terms first go through a Hadamard transform.
    """

    def multiply(a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        contracting, batch = numbers
        (a, a_axis), (b, b_axis) = _as_matrices(a, contracting[0], batch[0]), _as_matrices(b, contracting[1], batch[1])
        if mixed:
            a, b = _mix(a, a_axis, mixed), _mix(b, b_axis, mixed)
        lhs, rhs = quantize(0, a, (3 - a_axis, a_axis)), quantize(1, b, (3 - b_axis, b_axis))
        product = _multiply(lhs, rhs, (a_axis, b_axis), formats, result.dtype)
        return product.reshape(result.shape), lhs.outer + rhs.outer

    if any(axis is not None for x in (a, b) for axis in explicit_spec(x)):
        # Merging sharded axes has no explicit-mode type, so the compiler lays out this one matmul.
        whole = tuple(result.sharding.update(spec=jax.P()) for format in formats if format.scale)
        return jax.sharding.auto_axes(multiply, out_sharding=(result.sharding, whole))(a, b)
    return multiply(a, b)


def _as_matrices(x: jax.Array, contracting: Sequence[int], batch: Sequence[int]) -> tuple[jax.Array, int]:
    """x as (batch, free, contraction) or, where that saves a transpose, (batch, contraction, free)."""
    free = free_axes(x, contracting, batch)
    if not contracting or not free or max(contracting) > max(free):
        return merged(x, batch, free, contracting), 2
    return merged(x, batch, contracting, free), 1


def _mix(x: jax.Array, axis: int, size: int) -> jax.Array:
    """An orthogonal map of each group along the axis. Done to both operands, it leaves their product as it was."""
    matrix = signed_hadamard(size) / np.float32(math.sqrt(size))
    x = padded(x, axis, size)
    groups = x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
    spec = "bfgi,ij->bfgj" if axis == 2 else "bgif,ij->bgjf"
    return jnp.einsum(spec, groups, matrix, precision=lax.Precision.HIGHEST).reshape(x.shape)


def _multiply(a: Blocks, b: Blocks, axes: tuple[int, int], formats: Sequence[Format], dtype: Any) -> jax.Array:
    numbers = (((axes[0],), (axes[1],)), ((0,), (0,)))

    def on_cpu(a: Blocks, b: Blocks) -> jax.Array:
        algorithm = lax.DotAlgorithmPreset.F32_F32_F32
        return scheduling.finished(lax.dot_general(a.product, b.product, numbers, algorithm, jnp.float32)).astype(dtype)

    def emulated(a: Blocks, b: Blocks) -> jax.Array:
        return lax.dot_general(a.product, b.product, numbers, preferred_element_type=dtype)

    def on_accelerator(a: Blocks, b: Blocks) -> jax.Array:
        kernel = _kernel_format(formats)
        if kernel is None:
            return emulated(a, b)
        terms = a.values.shape[axes[0]]

        def lacks_kernel(target: chips.Target) -> bool:
            cuts_blocks = block_count(terms, kernel.block[-1]) % target.devices != 0  # if the contraction is sharded
            return cuts_blocks or not all(map(target.card.multiplies, formats))

        def in_cudnn(a: Blocks, b: Blocks) -> jax.Array:
            (a_data, a_scales), (b_data, b_scales) = map(_packed, (a, b), formats, axes, (kernel, kernel))
            product = jax.nn.scaled_matmul(a_data, b_data, a_scales, b_scales, preferred_element_type=dtype)
            return vary_like(vary_like(product, a.values), b.values)

        return chips.specialize(in_cudnn, {lacks_kernel: emulated}, a, b)

    return lax.platform_dependent(a, b, cpu=on_cpu, default=on_accelerator)


def _kernel_format(formats: Sequence[Format]) -> Format | None:
    """Which of cuDNN's block-scaled matmuls can multiply these operands exactly, if either.

    MXFP4 goes as MXFP8, which holds its values. XLA's own kernel for it can't be compiled when Triton is off.
    """
    kernel = _NVFP4 if formats[0].scale else _MXFP8
    return None if formats[0].block[-1] % kernel.block[-1] else kernel


def _packed(x: Blocks, format: Format, axis: int, kernel: Format) -> tuple[jax.Array, jax.Array]:
    """The data and scales as the kernel takes them, with the contraction last. A larger block repeats its scale."""
    *rows, length = format.block
    size, scales = kernel.block[-1], x.scales
    if rows:
        scales = repeat(scales, rows[0], 3 - axis, x.values.shape[3 - axis])
    if size < length:
        scales = repeat(scales, length // size, axis, block_count(x.values.shape[axis], size))
    scales = scaling.pack_block_scale(scales, format)
    if not format.scale:
        scales = lax.bitcast_convert_type(scales, jnp.float8_e8m0fnu)
    dtype = format.dtype if format.bits == 8 else kernel.dtype
    data = padded(jnp.moveaxis(x.values, axis, 2), 2, size).astype(dtype)
    return data, jnp.moveaxis(scales, axis, 2)
