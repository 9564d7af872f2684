"""The rule for matmuls and convolutions. Their operands arrive quantized, but for int8 ones and those in blocks."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ...core.formats import INT8
from ...core.numerics import integers, microscaling, products, scaling
from ...core.xla import scheduling
from ..axes import dimension_numbers, sums_within_groups
from ..plan.steps import Product
from ..registry import Trait
from . import rows
from .op import Op
from .value import Value

SIDES = ("lhs", "rhs")


def multiply(op: Op[Product], a: Value, b: Value, *groups: Value) -> list[Value]:
    step, sizes = op.step, [group.data for group in groups]
    if step.is_optimizers:
        return op.as_written(a, b, *groups)
    for side, operand, x in zip(SIDES, step.operands, (a, b), strict=True):
        if not operand.format.is_rounded_by_product:
            op.observer.rounded(step, side, operand.format, functools.partial(_as_rounded, x))
    if not step.is_quantized:
        options = {"precision": products.HIGHEST} if step.is_exact else {}
        return [Value(*op.bind(a.wide, b.wide, *sizes, **options))]

    product, operands = functools.partial(_product, op, sizes), _just_in_time(step, a, b)
    if step.formats[0].is_integer_rows:
        result = _in_integers(op, sizes, *operands)
    elif step.formats[0].block:
        result = _in_blocks(op, product, *operands)
    elif step.has(Trait.CONVOLVES):
        result = _convolve(step, product, *operands)
    else:
        result = _matmul(op, operands, sizes)
    result = result.holding(_committed_to_format(step, result.data))
    op.observer.multiplied(op, (a, b), sizes, result)
    if step.result.dtype != jnp.float32:
        return [Value(result.wide.astype(step.result.dtype))]
    return [result]


def _as_rounded(x: Value) -> tuple[jax.Array, Any, Any]:
    return x.unrounded, x.wide, math.prod(x.scales or [1.0])


def _just_in_time(step: Product, *operands: Value) -> list[Value]:
    early, late = step.early_operand, 1 - step.early_operand
    delayed = list(operands)
    delayed[early] = operands[early].holding(scheduling.just_in_time(operands[early].data, operands[late].data))
    return delayed


def _committed_to_format(step: Product, data: jax.Array) -> jax.Array:
    if step.gives_weight_gradient and step.result_format.bits == 16:  # all of them wait for the optimizer together
        return scheduling.pinned(scheduling.committed_cast(data))
    if step.has(Trait.CONVOLVES) and not step.place.is_backward:  # or a CPU keeps the float32 original
        return scheduling.pinned(data)
    return data


def _product(
    op: Op[Product], sizes: list[Any], a: jax.Array, b: jax.Array, dtype: Any, precision: Any = None, **params: Any
) -> jax.Array:
    (result,) = op.bind(a, b, *sizes, precision=precision, preferred_element_type=jnp.dtype(dtype), **params)
    return result


def _matmul(op: Op[Product], operands: list[Value], sizes: list[Any]) -> Value:
    step = op.step
    if sums_within_groups(step):
        (a, b), group_scales = rows.aligned_within_groups(step, operands, sizes[0])
    else:
        (a, b), group_scales = rows.aligned(step, operands), ()
    dtype = step.result_format.dtype

    def of_data(a: jax.Array, b: jax.Array, sizes: list[Any]) -> jax.Array:
        product = functools.partial(_product, op, sizes)
        return products.matmul(product, a, b, dtype, dimension_numbers(step), is_ragged=step.has(Trait.RAGGED))

    data = op.traced_once(of_data, dtype)(a.data, b.data, sizes)
    group_scales = tuple(jnp.expand_dims(scale, range(1, data.ndim)) for scale in group_scales)
    return Value(data, (*group_scales, *rows.result_scales(op, [a, b], data)))


def _convolve(step: Product, product: products.Product, a: Value, b: Value) -> Value:
    dtype = step.result_format.dtype
    if step.formats[0].bits == 8:  # XLA has no form that mixes E4M3 with E5M2, and bfloat16 holds the values of both
        a, b = (x.holding(scheduling.committed_cast(x.data)) for x in (a, b))
        return Value(product(a.wide.astype(jnp.bfloat16), b.wide.astype(jnp.bfloat16), dtype), ())
    is_forward = not step.place.is_backward
    data, *shifts = products.convolve(product, a.data, b.data, dtype, dimension_numbers(step), is_forward)
    return Value(data, scaling.two_factors(*(a.scales or ()), *(b.scales or ()), *shifts))


def _in_integers(op: Op[Product], sizes: list[Any], a: Value, b: Value) -> Value:
    step, dtype = op.step, op.step.result_format.dtype

    def on_rounded(side: int, parts: Any) -> None:
        op.observer.measured(step)
        op.observer.rounded(step, SIDES[side], INT8, parts)

    recipe = integers.Recipe(
        step.hadamard_size, step.balances, tuple(x.is_stochastic for x in step.operands), on_rounded
    )
    if step.has(Trait.RAGGED):
        numbers = op.params["ragged_dot_dimension_numbers"]
        return Value(integers.ragged_matmul(a.float32, b.float32, sizes[0], numbers, recipe).astype(dtype), ())
    result = step.origin.result_types[0].update(dtype=dtype)
    return Value(op.permuted(integers.matmul(a.float32, b.float32, dimension_numbers(step), recipe, result)), ())


def _in_blocks(op: Op[Product], product: products.Product, a: Value, b: Value) -> Value:
    step, quantize = op.step, functools.partial(_quantize_blocks, op)
    dtype, numbers = step.result_format.dtype, dimension_numbers(step)
    if step.has(Trait.CONVOLVES):
        lhs, rhs = microscaling.convolution_operands(a.float32, b.float32, quantize, op.params)
        return Value(product(lhs.product, rhs.product, dtype), lhs.outer + rhs.outer)
    if step.has(Trait.RAGGED):
        lhs, rhs = microscaling.ragged_operands(a.float32, b.float32, quantize, numbers)
        return Value(products.matmul(product, lhs.product, rhs.product, dtype, numbers), lhs.outer + rhs.outer)
    result = step.origin.result_types[0].update(dtype=dtype)
    data, outer = microscaling.matmul(a.float32, b.float32, quantize, numbers, step.formats, step.hadamard_size, result)
    return Value(op.permuted(data), outer)


def _quantize_blocks(op: Op[Product], side: int, x: jax.Array, axes: tuple[int, int]) -> microscaling.Blocks:
    operand = op.step.operands[side]
    blocks = microscaling.round_blocks(x, operand.format, axes, operand.is_stochastic)

    def parts() -> tuple[jax.Array, jax.Array, jax.Array]:
        rounded = math.prod(blocks.outer, start=blocks.product.astype(x.dtype))
        return x, rounded, math.prod(blocks.outer, start=blocks.scales)

    op.observer.rounded(op.step, SIDES[side], operand.format, parts)
    return blocks
