"""Matmuls and convolutions on MX operands: 8-bit values in blocks along the contraction.

Each product contracts other axes, so the backward pass rounds afresh.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...core import measuring, rounding, scaling, scheduling
from ...core.blocks import spread_blocks
from ...core.formats import Format
from ...core.mesh import explicit_spec, varying_axes
from .operation import Op


def multiply(op: Op, a: jax.Array, b: jax.Array) -> jax.Array:
    """The product of float32 operands, in the planned type."""
    lhs_format, rhs_format = op.step.choice.lhs, op.step.choice.rhs
    if op.step.name == "conv_general_dilated":
        return _convolve(op, a, b, lhs_format, rhs_format)

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return _dot(op, a, b, lhs_format, rhs_format)

    if any(axis is not None for x in (a, b) for axis in explicit_spec(x)):
        # Merging sharded axes has no explicit-mode type, so the compiler lays out this one product.
        return jax.sharding.auto_axes(dot, out_sharding=op.step.outputs[0].aval.sharding)(a, b)
    return dot(a, b)


@jax.jit(static_argnames=("format", "axis"))
def _round_blocks(x: jax.Array, format: Format, axis: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The 8-bit values as float32, the blocks' scales, and their product, which bfloat16 holds exactly."""
    assert format.block_size is not None
    scale = scaling.scale_for(measuring.measure_blocks(x, format.block_size, axis), format)
    values = rounding.round_nearest(x * spread_blocks(rounding.reciprocal(scale), format.block_size, x, axis), format)
    return values, scale, (values * spread_blocks(scale, format.block_size, x, axis)).astype(jnp.bfloat16)


def _round(op: Op, role: str, x: jax.Array, format: Format, axis: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    values, scale, product = _round_blocks(x, format, axis)
    op.observer.rounded(op.step, role, format, lambda: (x, product.astype(jnp.float32), scale))
    return values, scale, product


def _convolve(op: Op, a: jax.Array, b: jax.Array, lhs_format: Format, rhs_format: Format) -> jax.Array:
    """Blocks run along the input features of one group. XLA has no block-scaled convolution."""
    numbers, groups = op.params["dimension_numbers"], op.params["feature_group_count"]
    axis = numbers.lhs_spec[1]
    grouped = a.reshape(*a.shape[:axis], groups, -1, *a.shape[axis + 1 :]) if groups > 1 else a
    a = _round(op, "lhs", grouped, lhs_format, axis + (groups > 1))[2].reshape(a.shape)
    b = _round(op, "rhs", b, rhs_format, numbers.rhs_spec[1])[2]
    return op.bind(a, b, precision=None, preferred_element_type=op.step.choice.result.dtype)[0]


def _as_matrices(x: jax.Array, contracting: Sequence[int], batch: Sequence[int]) -> tuple[jax.Array, int]:
    """x as (batch, free, contraction) or, where that saves a transpose, (batch, contraction, free)."""
    free = [axis for axis in range(x.ndim) if axis not in (*contracting, *batch)]
    contraction_last = not contracting or not free or max(contracting) > max(free)
    groups = (batch, free, contracting) if contraction_last else (batch, contracting, free)
    x = x.transpose([axis for group in groups for axis in group]).reshape(
        [math.prod(x.shape[axis] for axis in group) for group in groups]
    )
    return x, 2 if contraction_last else 1


def _dot(op: Op, a: jax.Array, b: jax.Array, lhs_format: Format, rhs_format: Format) -> jax.Array:
    contracting, batch = op.params["dimension_numbers"]
    (a, a_axis), (b, b_axis) = _as_matrices(a, contracting[0], batch[0]), _as_matrices(b, contracting[1], batch[1])
    numbers = (((a_axis,), (b_axis,)), ((0,), (0,)))

    dtype = op.step.choice.result.dtype

    def on_cpu(a: Any, b: Any) -> jax.Array:
        return lax.dot_general(a[2], b[2], numbers, lax.DotAlgorithmPreset.F32_F32_F32, jnp.float32).astype(dtype)

    def emulated(a: Any, b: Any) -> jax.Array:
        return lax.dot_general(a[2], b[2], numbers, preferred_element_type=dtype)

    def native(a: Any, b: Any) -> jax.Array:
        (a_data, a_scale), (b_data, b_scale) = _native(a, lhs_format, a_axis), _native(b, rhs_format, b_axis)
        return lax.scaled_dot(
            a_data, b_data, lhs_scale=a_scale, rhs_scale=b_scale, dimension_numbers=numbers,
            preferred_element_type=dtype,
        )  # fmt: skip

    def on_accelerator(a: Any, b: Any) -> jax.Array:
        return lax.cond(scheduling.scales_blocks(), native, emulated, a, b)

    operands = _round(op, "lhs", a, lhs_format, a_axis), _round(op, "rhs", b, rhs_format, b_axis)
    # `scaled_dot` has no rule for `shard_map`'s types.
    product = lax.platform_dependent(*operands, cpu=on_cpu, default=emulated if varying_axes(a) else on_accelerator)
    unpermuted: Any = op.step.eqn.outvars[0].aval
    product = product.reshape(unpermuted.shape)
    return product if op.step.permutation is None else product.transpose(op.step.permutation)


def _native(rounded: Any, format: Format, axis: int) -> tuple[jax.Array, jax.Array]:
    values, scale, _ = rounded
    padding = [(0, -size % (format.block_size or 1) if i == axis else 0) for i, size in enumerate(values.shape)]
    return jnp.pad(values, padding).astype(format.dtype), scaling.pack_block_scale(scale)
