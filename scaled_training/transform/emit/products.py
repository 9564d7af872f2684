"""The rule for matmuls and convolutions. The plan has rounded their operands, unless those go in blocks."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ...core.formats import FLOAT32
from ...core.numerics import microscaling, products, scaling
from ...core.xla import scheduling
from ..label.needs import Need
from .operation import Op, Value


def multiply(op: Op, a: Value, b: Value, *groups: Value) -> list[Value]:
    choice, operands, values, sizes = op.step.choice, (a, b), [a, b], [x.data for x in groups]
    is_convolution = op.step.name == "conv_general_dilated"
    numbers = (
        op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers if groups else op.params["dimension_numbers"]
    )
    for role, format, x in zip(("lhs", "rhs"), (choice.lhs, choice.rhs), operands, strict=True):
        if not format.block_size:
            op.observer.rounded(op.step, role, format, functools.partial(_as_rounded, x))
    if choice.lhs == FLOAT32:
        options = {"precision": products.HIGHEST} if choice.need is Need.ANGLE else {}
        return [Value(*op.bind(a.wide, b.wide, *sizes, **options))]

    waiting, awaited = operands[choice.waits], operands[1 - choice.waits]
    values[choice.waits] = waiting.holding(scheduling.just_in_time(waiting.data, awaited.data))
    (lhs, rhs), dtype, product = values, choice.result.dtype, functools.partial(_product, op, sizes)
    if choice.lhs.block_size:
        data, outer = _in_blocks(op, product, lhs.float32, rhs.float32, numbers)
        result = Value(data, outer)
    else:
        data, *scales = (
            [products.matmul(product, lhs.data, rhs.data, dtype, numbers, is_ragged=bool(groups))]
            if not is_convolution
            else products.convolve(product, lhs.data, rhs.data, dtype, numbers, not op.step.place.is_backward)
        )
        result = Value(data, scaling.two_factors(*lhs.scales or (), *rhs.scales or (), *scales))
    if choice.gives_weight_gradient and choice.result.bits == 16:  # all of them wait for the optimizer together
        result = result.holding(scheduling.pinned(scheduling.kept_rounded(result.data)))
    elif is_convolution and not op.step.place.is_backward:  # or a CPU keeps the float32 original
        result = result.holding(scheduling.pinned(result.data))

    op.observer.multiplied(op, operands, sizes, result)
    traced = op.step.outputs[0].aval.dtype
    return [result if traced == jnp.float32 else Value(result.wide.astype(traced))]


def _as_rounded(x: Value) -> tuple[jax.Array, Any, Any]:
    return x.unrounded, x.wide, math.prod(x.scales or [1.0])


def _product(
    op: Op, sizes: list[Any], a: jax.Array, b: jax.Array, dtype: Any, precision: Any = None, **params: Any
) -> jax.Array:
    return op.bind(a, b, *sizes, precision=precision, preferred_element_type=jnp.dtype(dtype), **params)[0]


def _in_blocks(op: Op, product: products.Product, a: jax.Array, b: jax.Array, numbers: Any) -> tuple[jax.Array, Any]:
    choice = op.step.choice
    formats, dtype = (choice.lhs, choice.rhs), choice.result.dtype

    def round(side: int, x: jax.Array, axes: tuple[int, int]) -> microscaling.Blocks:
        blocks = microscaling.round_blocks(x, formats[side], axes, choice.stochastic[side])
        outer = functools.partial(math.prod, blocks.outer)
        parts = lambda: (x, outer(start=blocks.product.astype(x.dtype)), outer(start=blocks.scales))  # noqa: E731
        op.observer.rounded(op.step, ("lhs", "rhs")[side], formats[side], parts)
        return blocks

    if op.step.name == "conv_general_dilated":
        lhs, rhs = microscaling.convolution_operands(a, b, round, op.params)
        return product(lhs.product, rhs.product, dtype), lhs.outer + rhs.outer
    if op.step.name == "ragged_dot_general":
        lhs, rhs = microscaling.ragged_operands(a, b, round, numbers)
        return products.matmul(product, lhs.product, rhs.product, dtype, numbers), lhs.outer + rhs.outer
    result = op.step.eqn.outvars[0].aval.update(dtype=dtype)
    data, outer = microscaling.matmul(a, b, round, numbers, formats, choice.hadamard_size, result)
    return op.permuted(data), outer
