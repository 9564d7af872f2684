"""Carries scales that differ from row to row through a matmul.

A scale along a factor's free or batch axes goes on with the result. One along the contraction can't: a weight's
gradient sums over the very rows that its operands were scaled by. So it moves into the data of one operand.
"""

import jax
import jax.numpy as jnp
from jax import lax

from ...core.numerics import aligning, scaling
from ...core.xla.mesh import explicit_spec
from ..axes import FactorAxes, factor_axes
from ..plan.steps import Product
from .op import Op
from .value import Value


def aligned(step: Product, operands: list[Value]) -> list[Value]:
    """The same matmul's operands, with no scale that varies along the contraction."""
    taker = step.aligned_operand
    operands, moved = _split_off_scales(step, operands)
    if moved:
        target, axes = operands[taker], factor_axes(step)[taker].contracted
        data, scales = aligning.align(target.data, moved, step.formats[taker], axes)
        operands[taker] = Value(data, (*scales, *(target.scales or ())))
    return operands


def aligned_within_groups(
    step: Product, operands: list[Value], sizes: jax.Array
) -> tuple[list[Value], aligning.Scales]:
    """The same for a ragged contraction, and the scales of each group's result."""
    taker = step.aligned_operand
    operands, moved = _split_off_scales(step, operands)
    if not moved:
        return operands, ()
    data, scales = aligning.align_groups(operands[taker].data, moved, step.formats[taker], sizes)
    operands[taker] = operands[taker].holding(data)
    return operands, scales


def _split_off_scales(step: Product, operands: list[Value]) -> tuple[list[Value], aligning.Scales]:
    """The operands without the scales that vary along the contraction, and those along the aligned operand's axes."""
    axes, taker = factor_axes(step), step.aligned_operand
    sides = [side for side in (0, 1) if _varies_along_contraction(operands[side], axes[side])]
    moved = (_onto(_scale(operands[side]), axes[side], axes[taker], operands[taker].data.ndim) for side in sides)
    return [Value(x.data, ()) if side in sides else x for side, x in enumerate(operands)], tuple(moved)


def result_scales(op: Op[Product], operands: list[Value], result: jax.Array) -> tuple[jax.Array, ...]:
    """The operands' scales, in shapes that broadcast against the result."""
    axes, scales = factor_axes(op.step), []
    for side, operand in enumerate(operands):
        for scale in operand.scales or ():
            if scale.size == 1:
                scales.append(scale.reshape(()))
            else:
                scales.append(_sharded_like(op.permuted(_in_result(scale, axes, side, result.ndim)), result))
    shapes = {scale.shape for scale in scales if scale.ndim}
    # Rows' scales and columns' would combine into a matrix as large as the result.
    return scaling.two_factors(*scales) if len(shapes) <= 1 else tuple(scales)


def _scale(x: Value) -> jax.Array:
    (scale,) = x.scales or ()
    return scale


def _varies_along_contraction(x: Value, axes: FactorAxes) -> bool:
    return any(scale.ndim and scale.shape[axis] > 1 for scale in x.scales or () for axis in axes.contracted)


def _onto(scale: jax.Array, own: FactorAxes, other: FactorAxes, ndim: int) -> jax.Array:
    """A scale along one factor's batch and contracted axes, along the other's."""
    sources = zip((*other.batch, *other.contracted), (*own.batch, *own.contracted), strict=True)
    return _placed(scale, dict(sources), ndim)


def _in_result(scale: jax.Array, axes: list[FactorAxes], side: int, ndim: int) -> jax.Array:
    """A result's axes are any groups, the batch, the left factor's free axes, and then the right one's."""
    own = axes[side]
    first_batch = ndim - len(own.batch) - len(axes[0].free) - len(axes[1].free)
    first_free = first_batch + len(own.batch) + side * len(axes[0].free)
    return _placed(scale, dict(enumerate(own.batch, first_batch)) | dict(enumerate(own.free, first_free)), ndim)


def _placed(scale: jax.Array, sources: dict[int, int], ndim: int) -> jax.Array:
    """An array of `ndim` axes, in which each key is the scale's axis of that value. All other axes have size 1."""
    kept = [sources[axis] for axis in sorted(sources)]
    dropped = [axis for axis in range(scale.ndim) if axis not in kept]
    compact = lax.squeeze(scale.transpose(kept + dropped), range(len(kept), scale.ndim))
    return jnp.expand_dims(compact, [axis for axis in range(ndim) if axis not in sources])


def _sharded_like(scale: jax.Array, x: jax.Array) -> jax.Array:
    spec = [axes if size > 1 else None for axes, size in zip(explicit_spec(x), scale.shape, strict=True)]
    if spec == explicit_spec(scale):
        return scale
    return jax.sharding.reshard(scale, jax.typeof(x).sharding.update(spec=jax.P(*spec)))
