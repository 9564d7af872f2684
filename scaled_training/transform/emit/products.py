"""The rule for matmuls and convolutions. The plan has rounded their operands, unless those go in blocks."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ...core import microscaling, products, scaling, scheduling
from ...core.formats import FLOAT32
from ..label.needs import Need
from .operation import Op, Value


def multiply(op: Op, *operands: Value) -> list[Value]:
    choice, numbers, values = op.step.choice, op.params["dimension_numbers"], list(operands)
    for role, format, x in zip(("lhs", "rhs"), (choice.lhs, choice.rhs), operands, strict=True):
        if not format.block_size:
            op.observer.rounded(op.step, role, format, functools.partial(_as_rounded, x))
    if choice.lhs == FLOAT32:
        options = {"precision": products.HIGHEST} if choice.need is Need.ANGLE else {}
        return [Value(*op.bind(*(x.wide for x in operands), **options))]

    waiting, awaited = operands[choice.waits], operands[1 - choice.waits]
    values[choice.waits] = waiting.holding(scheduling.just_in_time(waiting.data, awaited.data))
    (lhs, rhs), dtype, product = values, choice.result.dtype, functools.partial(_product, op)
    if choice.lhs.block_size:
        result = Value(_in_blocks(op, lhs.float32, rhs.float32), ())
    else:
        data, *scales = (
            [products.matmul(product, lhs.data, rhs.data, dtype, numbers)]
            if op.step.name == "dot_general"
            else products.convolve(product, lhs.data, rhs.data, dtype, numbers, not op.step.place.is_backward)
        )
        result = Value(data, scaling.two_factors(*lhs.scales or (), *rhs.scales or (), *scales))
    if choice.gives_weight_gradient and choice.result.bits == 16:  # all of them wait for the optimizer together
        result = result.holding(scheduling.pinned(scheduling.kept_rounded(result.data)))
    elif op.step.name != "dot_general" and not op.step.place.is_backward:  # or a CPU keeps the float32 original
        result = result.holding(scheduling.pinned(result.data))

    avals: list[Any] = [var.aval for var in op.step.eqn.invars]
    exact = (_as_rounded(x)[0].astype(aval.dtype) for x, aval in zip(operands, avals, strict=True))
    op.observer.multiplied(op.step, lambda: (op.bind(*exact)[0], result.wide))
    traced = op.step.outputs[0].aval.dtype
    return [result if traced == jnp.float32 else Value(result.wide.astype(traced))]


def _as_rounded(x: Value) -> tuple[jax.Array, Any, Any]:
    return jnp.asarray(x.wide if x.exact is None else x.exact), x.wide, math.prod(x.scales or [1.0])


def _product(op: Op, a: jax.Array, b: jax.Array, dtype: Any, precision: Any = None) -> jax.Array:
    return op.bind(a, b, precision=precision, preferred_element_type=jnp.dtype(dtype))[0]


def _in_blocks(op: Op, a: jax.Array, b: jax.Array) -> jax.Array:
    formats, dtype = (op.step.choice.lhs, op.step.choice.rhs), op.step.choice.result.dtype

    def round(side: int, x: jax.Array, axis: int) -> microscaling.Blocks:
        role, blocks = ("lhs", "rhs")[side], microscaling.round_blocks(x, formats[side], axis)
        op.observer.rounded(op.step, role, formats[side], lambda: (x, blocks.product.astype(x.dtype), blocks.scales))
        return blocks

    if op.step.name != "dot_general":
        return _product(op, *microscaling.convolution_operands(a, b, round, op.params), dtype)
    result = op.step.eqn.outvars[0].aval.update(dtype=dtype)
    return op.permuted(microscaling.matmul(a, b, round, op.params["dimension_numbers"], formats, result))
