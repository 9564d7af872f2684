"""Matmuls and convolutions on MX operands: 8-bit values in blocks along the contraction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from . import measuring, rounding, scaling, scheduling
from .blocks import spread_blocks
from .formats import Format
from .mesh import explicit_spec, varying_axes


class Blocks(NamedTuple):
    """The 8-bit values as float32, the blocks' scales, and their product, which bfloat16 holds exactly."""

    values: jax.Array
    scales: jax.Array
    product: jax.Array


# Rounds the left (0) or right (1) operand along an axis.
Round = Callable[[int, jax.Array, int], Blocks]


@jax.jit(static_argnames=("format", "axis"))
def round_blocks(x: jax.Array, format: Format, axis: int) -> Blocks:
    assert format.block_size is not None
    scale = scaling.scale_for(measuring.measure_blocks(x, format.block_size, axis), format)
    values = rounding.round_nearest(x * spread_blocks(rounding.reciprocal(scale), format.block_size, x, axis), format)
    return Blocks(values, scale, (values * spread_blocks(scale, format.block_size, x, axis)).astype(jnp.bfloat16))


def convolution_operands(a: jax.Array, b: jax.Array, round: Round, params: Any) -> tuple[jax.Array, jax.Array]:
    """Blocks run along the input features of one group. XLA has no block-scaled convolution."""
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    axis = numbers.lhs_spec[1]
    grouped = a.reshape(*a.shape[:axis], groups, -1, *a.shape[axis + 1 :]) if groups > 1 else a
    return round(0, grouped, axis + (groups > 1)).product.reshape(a.shape), round(1, b, numbers.rhs_spec[1]).product


def matmul(a: jax.Array, b: jax.Array, round: Round, numbers: Any, formats: Sequence[Format], result: Any) -> jax.Array:
    """`dot_general` of float32 operands, with the shape, type and sharding of the abstract `result`."""

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        contracting, batch = numbers
        (a, a_axis), (b, b_axis) = _as_matrices(a, contracting[0], batch[0]), _as_matrices(b, contracting[1], batch[1])
        product = _multiply(round(0, a, a_axis), round(1, b, b_axis), (a_axis, b_axis), formats, result.dtype)
        return product.reshape(result.shape)

    if any(axis is not None for x in (a, b) for axis in explicit_spec(x)):
        # Merging sharded axes has no explicit-mode type, so the compiler lays out this one product.
        return jax.sharding.auto_axes(multiply, out_sharding=result.sharding)(a, b)
    return multiply(a, b)


def _as_matrices(x: jax.Array, contracting: Sequence[int], batch: Sequence[int]) -> tuple[jax.Array, int]:
    """x as (batch, free, contraction) or, where that saves a transpose, (batch, contraction, free)."""
    free = [axis for axis in range(x.ndim) if axis not in (*contracting, *batch)]
    contraction_last = not contracting or not free or max(contracting) > max(free)
    groups = (batch, free, contracting) if contraction_last else (batch, contracting, free)
    x = x.transpose([axis for group in groups for axis in group]).reshape(
        [math.prod(x.shape[axis] for axis in group) for group in groups]
    )
    return x, 2 if contraction_last else 1


def _multiply(a: Blocks, b: Blocks, axes: tuple[int, int], formats: Sequence[Format], dtype: Any) -> jax.Array:
    numbers = (((axes[0],), (axes[1],)), ((0,), (0,)))

    def on_cpu(a: Blocks, b: Blocks) -> jax.Array:
        algorithm = lax.DotAlgorithmPreset.F32_F32_F32
        return lax.dot_general(a.product, b.product, numbers, algorithm, jnp.float32).astype(dtype)

    def emulated(a: Blocks, b: Blocks) -> jax.Array:
        return lax.dot_general(a.product, b.product, numbers, preferred_element_type=dtype)

    def native(a: Blocks, b: Blocks) -> jax.Array:
        (a_data, a_scale), (b_data, b_scale) = map(_packed, (a, b), formats, axes)
        return lax.scaled_dot(
            a_data, b_data, lhs_scale=a_scale, rhs_scale=b_scale, dimension_numbers=numbers,
            preferred_element_type=dtype,
        )  # fmt: skip

    def on_accelerator(a: Blocks, b: Blocks) -> jax.Array:
        return lax.cond(scheduling.scales_blocks(), native, emulated, a, b)

    # `scaled_dot` has no rule for `shard_map`'s types.
    return lax.platform_dependent(a, b, cpu=on_cpu, default=emulated if varying_axes(a.values) else on_accelerator)


def _packed(x: Blocks, format: Format, axis: int) -> tuple[jax.Array, jax.Array]:
    padding = [(0, -size % (format.block_size or 1) if i == axis else 0) for i, size in enumerate(x.values.shape)]
    return jnp.pad(x.values, padding).astype(format.dtype), scaling.pack_block_scale(x.scales)
