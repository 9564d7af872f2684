"""Hints for XLA. They change no value, and vanish on the platforms that don't need them.

The CPU backend runs each kernel as early as it can, so every layer's float32 temporaries are alive at once. It also
copies cheap expressions into their consumers, which keeps the float32 original of a quantized tensor.
`lax.optimization_barrier` is no help there: JAX 0.10 drops it before either is decided.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .mesh import explicit_spec, varying_axes

# Smaller tensors aren't worth a hint.
LARGE = 1 << 16
_NARROW_TYPES = (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2)


def _same(x: jax.Array, *_: Any) -> jax.Array:
    return x


def _hint(name: str, default: Callable[..., jax.Array] = _same, **platforms: Callable[..., jax.Array]) -> Primitive:
    primitive = Primitive(f"scaled_training_{name}")
    primitive.def_impl(_same)
    primitive.def_abstract_eval(_same)
    for platform, lowering in [(None, default), *platforms.items()]:
        mlir.register_lowering(primitive, mlir.lower_fun(lowering, multiple_results=False), platform=platform)

    def batched(operands: Any, axes: Any) -> tuple[jax.Array, Any]:
        return primitive.bind(*operands) if len(operands) == 1 else operands[0], axes[0]

    batching.primitive_batchers[primitive] = batched
    return primitive


def _as_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def _divide_by_one(x: jax.Array) -> jax.Array:
    # XLA never copies a division. It can't see that this one is by 1; LLVM can, and removes it.
    bits = _as_bits(x)
    return lax.bitcast_convert_type(lax.div(bits, (bits | 1).astype(bool).astype(bits.dtype)), x.dtype)


def _wait(x: jax.Array, other: jax.Array) -> jax.Array:
    # Nor can it see that this is never true. It would convert short floats to float32 only to choose between them.
    never = _as_bits(other[(0,) * other.ndim]) | 1 == 0
    return lax.bitcast_convert_type(jnp.where(never, 0, _as_bits(x)), x.dtype)


def _hold(*arrays: jax.Array) -> list[jax.Array]:
    return [_divide_by_one(x) if x.size > LARGE and x.dtype in _NARROW_TYPES else x for x in arrays]


pin_p = _hint("pin", cpu=_divide_by_one)
# XLA won't copy a sum whose readers wait for each other, but will if they all read it through one unary operation.
recompute_p = _hint("recompute", cpu=lambda x: lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23))
wait_for_p = _hint("wait_for", cpu=_wait)
_commit_cast_p = _hint("commit_cast", lax.optimization_barrier, cpu=_same)
_row_major_p = _hint("row_major")


def _through_words(x: jax.Array) -> jax.Array:
    length = x.shape[-1]
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % 4)])
    words = lax.optimization_barrier(lax.bitcast_convert_type(padded.reshape(*x.shape[:-1], -1, 4), jnp.int32))
    return lax.bitcast_convert_type(words, x.dtype).reshape(padded.shape)[..., :length]


_contiguous_rows_p = _hint("contiguous_rows", lax.optimization_barrier, cpu=_same, cuda=_through_words)


def _lower_row_major(context: mlir.LoweringRuleContext, x: Any) -> Any:
    # XLA gathers a sharded tensor to constrain its layout, and `jax.export` refuses the constraint.
    on_one_device = getattr(context.module_context.axis_context, "num_devices", None) == 1
    if not on_one_device or context.is_forward_compat():
        return [x]
    layout = Layout(tuple(range(len(x.type.shape))))
    return mlir.lower_fun(lambda x: with_layout_constraint(x, layout), multiple_results=False)(context, x)


mlir.register_lowering(_row_major_p, _lower_row_major, platform="cuda")


_barrier_p = Primitive("scaled_training_barrier")  # JAX's own would make its operands vary alike inside `shard_map`
_barrier_p.multiple_results = True
_barrier_p.def_impl(lambda *arrays: arrays)
_barrier_p.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_barrier_p, mlir.lower_fun(lambda *arrays: lax.optimization_barrier(arrays)))
mlir.register_lowering(_barrier_p, mlir.lower_fun(_hold), platform="cpu")
batching.primitive_batchers[_barrier_p] = lambda arrays, axes: (_barrier_p.bind(*arrays), axes)


def barrier(arrays: Sequence[Any]) -> list[Any]:
    """The arrays. XLA holds them as they are, and can't tell that what it computes from them was computed before."""
    return _barrier_p.bind(*arrays)


def pinned(x: jax.Array) -> jax.Array:
    """x, computed once and held in its own type."""
    return pin_p.bind(x)


def recomputed(x: jax.Array) -> jax.Array:
    """x. If it is large, each of its readers computes it, and it is never held."""
    return recompute_p.bind(x) if x.dtype == jnp.float32 and x.size > LARGE else x


def finished(x: jax.Array) -> jax.Array:
    """x, a matmul's float32 result, which a CPU computes whole before it goes on.

    Its matmul library would take the casts around the matmul and a softmax after it into one kernel, and repeat the
    matmul for each piece of a row: 36 rows of 49,152 logits took a minute. It can't take this hint.
    """
    return recomputed(x)


def wait_for(x: jax.Array, other: Any) -> jax.Array:
    """x, but on a CPU not before `other` is known."""
    return wait_for_p.bind(x, other)


def just_in_time(x: jax.Array, other: jax.Array) -> jax.Array:
    """x, an operand. A CPU multiplies float32 copies, and a large one is not made before the other operand."""
    is_local = not any(explicit_spec(other)) and varying_axes(x) == varying_axes(other)
    return wait_for(x, other) if x.size > LARGE and is_local else x


def committed_cast(x: jax.Array) -> jax.Array:
    """x, just cast to fewer bits. Without this, a GPU skips the cast if a cast back to more bits follows."""
    return _commit_cast_p.bind(x)


def row_major(x: jax.Array) -> jax.Array:
    """x, an operand or result of an FP8 GEMM.

    That GEMM has only one layout. Without this, XLA spreads it through the float32 arithmetic on either side, as far as
    the optimizer, and transposes 32-bit tensors where it could transpose 8-bit ones.
    """
    return _row_major_p.bind(x) if x.size > LARGE else x


def contiguous_rows(x: jax.Array) -> jax.Array:
    """x, an int8 operand with the contraction last, which INT8 tensor cores need last in memory too.

    XLA merges a transpose into a Triton matmul, through any barrier. It can't once four entries share an int32.
    """
    return _contiguous_rows_p.bind(x)
