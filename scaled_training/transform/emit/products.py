"""Matmuls and convolutions, on operands that the plan has rounded."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import rounding, scaling, scheduling
from ...core.formats import FLOAT16, FLOAT32
from ..label.needs import Need
from . import microscaling
from .operation import Op
from .value import Value

# At the default precision, an FP8 GEMM on Hopper keeps its running sum in far fewer bits than float32's.
_FLOAT32_SUMS = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)


def multiply(op: Op, lhs: Value, rhs: Value) -> list[Value]:
    choice, dtype = op.step.choice, op.step.outputs[0].aval.dtype
    if not choice.lhs.block_size:
        for role, format, x in (("lhs", choice.lhs, lhs), ("rhs", choice.rhs, rhs)):
            op.observer.rounded(op.step, role, format, lambda x=x: (_exact(x), x.wide, math.prod(x.scales or [1.0])))  # type: ignore[misc]
    if choice.lhs == FLOAT32:
        # A GPU's float32 matmul has 11 bits unless it is asked for more.
        return [
            Value(*op.bind(lhs.wide, rhs.wide, **({"precision": _FLOAT32_SUMS} if choice.need is Need.ANGLE else {})))
        ]
    if choice.lhs.block_size:
        result = Value(microscaling.multiply(op, lhs.float32, rhs.float32), ())
    else:
        assert lhs.scales is not None and rhs.scales is not None
        emit = _matmul if op.step.name == "dot_general" else _convolve
        data, *scales = emit(op, _just_in_time(lhs, rhs, op), _just_in_time(rhs, lhs, op))
        result = Value(data, scaling.two_factors(*lhs.scales, *rhs.scales, *scales))
    if choice.gives_weight_gradient and choice.result.bits == 16:  # all of them wait for the optimizer together
        result = result.holding(scheduling.pinned(scheduling.kept_rounded(result.data)))

    def parts() -> tuple[Any, Any]:
        operands = (_exact(x).astype(node.aval.dtype) for x, node in zip((lhs, rhs), op.step.eqn.invars, strict=True))
        return op.bind(*operands)[0], result.wide

    op.observer.multiplied(op.step, parts)
    return [result if dtype == jnp.float32 else Value(result.wide.astype(dtype))]


def _exact(value: Value) -> jax.Array:
    return jnp.asarray(value.wide if value.exact is None else value.exact)


def _just_in_time(value: Value, other: Value, op: Op) -> jax.Array:
    """A CPU multiplies float32 copies. A large weight's is made for each use, rather than kept between them."""
    if op.step.parameter and value.data.size > max(scheduling.LARGE, other.data.size) and other.scales:
        return scheduling.after(value.data, other.scales[0])
    return value.data


def _product(op: Op, a: jax.Array, b: jax.Array, dtype: Any, precision: Any = None) -> jax.Array:
    return op.bind(a, b, precision=precision, preferred_element_type=jnp.dtype(dtype))[0]


def _matmul(op: Op, a: jax.Array, b: jax.Array) -> tuple[jax.Array]:
    choice, dtype = op.step.choice, op.step.choice.result.dtype
    if choice.lhs == FLOAT16:
        # XLA writes a product with a vector as multiplications, and would skip the casts before those.
        terms = math.prod(a.shape[axis] for axis in op.params["dimension_numbers"][0][0])
        batch = math.prod(a.shape[axis] for axis in op.params["dimension_numbers"][1][0])
        if terms == 1 or batch * terms in (a.size, b.size):
            a, b = scheduling.kept_rounded(a), scheduling.kept_rounded(b)
        return (_product(op, a, b, dtype),)

    def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        if choice.lhs.bits == 8:
            return _product(op, rounding.decode(a), rounding.decode(b), jnp.float32).astype(dtype)
        # On exact float32 copies: XLA compiles bfloat16 matmuls in layouts that it then can't run.
        return _product(op, a, b, jnp.float32, lax.DotAlgorithmPreset.F32_F32_F32).astype(dtype)

    def native(a: jax.Array, b: jax.Array) -> jax.Array:
        if choice.lhs.bits == 16:
            return _product(op, a, b, dtype)
        return scheduling.row_major(
            _product(op, scheduling.row_major(a), scheduling.row_major(b), dtype, _FLOAT32_SUMS)
        )

    return (lax.platform_dependent(a, b, cpu=on_cpu, default=native),)


def _convolve(op: Op, a: jax.Array, b: jax.Array) -> tuple[Any, ...]:
    """A convolution has one type for its operands and its result, or it runs in float32. bfloat16 holds 8-bit values."""
    choice = op.step.choice
    if choice.lhs.bits == 8:
        a, b = (rounding.decode(x).astype(jnp.bfloat16) for x in (a, b))
    if choice.result != FLOAT16:
        return (_product(op, a, b, choice.result.dtype),)
    # Float16 data is below 2^16. To keep any sum of products there too, the operands give up range, a kernel first.
    terms = math.prod(b.shape[axis] for axis in op.params["dimension_numbers"].rhs_spec[1:])
    room = 15 - math.ceil(math.log2(terms))
    lhs_room = max(room, room // 2) if not op.step.place.is_backward else room // 2
    shifts = [np.float32(2.0 ** (14 - bits)) for bits in (lhs_room, room - lhs_room)]
    a, b = ((x.astype(jnp.float32) / shift).astype(jnp.float16) for x, shift in zip((a, b), shifts, strict=True))
    return _product(op, a, b, jnp.float16), shifts[0] * shifts[1]
