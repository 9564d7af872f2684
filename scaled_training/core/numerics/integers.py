"""Matmuls of int8 by int8, summed in int32, with a scale for each row of each operand.

Integers are evenly spaced, so one large entry costs its whole row precision. Two exact rewritings of the matmul spread
such entries out before quantizing: a Hadamard transform of both operands, and balancing each term between the two.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..xla import scheduling
from ..xla.mesh import explicit_spec
from . import noise
from .bits import from_bits
from .groups import group_of_rows
from .matrices import free_axes, merged, padded, signed_hadamard

LARGEST = 127
# This many products of the largest integers still fit int32.
LONGEST_SUM = 2**17
# Its reciprocal is finite, and a scale of a 127th of it is a normal float32.
_LEAST_MAXIMUM = np.float32(2.0**-118)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """int8 data with the contraction last, and a float32 scale for each row. It is NaN if the row wasn't finite."""

    data: jax.Array
    scales: jax.Array


@dataclasses.dataclass(frozen=True)
class Recipe:
    """
    Attributes:
      hadamard_size: if not 0, groups of this many terms are mixed. That spreads a feature that is large in every row.
      balances: whether each term's size is shared between the operands. That suits a sum over examples, where one
        example may be far larger than the rest, or be masked out by a gradient of zero.
      is_stochastic: for each operand, whether it rounds stochastically.
      on_rounded: is shown each operand's side, and a function that gives its values before and after, and its scales.
    """

    hadamard_size: int
    balances: bool
    is_stochastic: tuple[bool, ...]
    on_rounded: Callable[[int, Callable[[], tuple[jax.Array, ...]]], None]


def matmul(a: jax.Array, b: jax.Array, numbers: Any, recipe: Recipe, result: Any) -> jax.Array:
    """`dot_general` of float32 operands. Its type is that of the abstract `result`."""

    def multiply(*operands: jax.Array) -> jax.Array:
        a, b = map(_as_rows, operands, *numbers)
        if recipe.balances:
            a, b = _balanced(a, b, _largest(a, 1), _largest(b, 1))
        lhs, rhs = _rounded_operands(a, b, recipe, tuple(map(_is_transposed, operands, numbers[0])))
        product = _sums(lhs.data, rhs.data) * lhs.scales * _column_scales(rhs, a, recipe)
        return product.astype(result.dtype).reshape(result.shape)

    if any(axis is not None for x in (a, b) for axis in explicit_spec(x)):
        # Merging sharded axes has no explicit-mode type, so the compiler lays out this one matmul.
        return jax.sharding.auto_axes(multiply, out_sharding=result.sharding)(a, b)
    return multiply(a, b)


def ragged_matmul(a: jax.Array, b: jax.Array, sizes: jax.Array, numbers: Any, recipe: Recipe) -> jax.Array:
    """`ragged_dot_general` with one contracted axis and no batch axes, as float32. Unused rows must be zero."""
    contracting, _ = numbers.dot_dimension_numbers
    (a_axis,), (b_axis,) = contracting
    a = jnp.moveaxis(a, a_axis, -1)
    if not numbers.rhs_group_dimensions:
        return _sum_within_groups(a, jnp.moveaxis(b, b_axis, -1), sizes, recipe)
    b = jnp.moveaxis(b, (*numbers.rhs_group_dimensions, b_axis), (0, -1))
    return _multiply_by_groups(a, b, sizes, recipe)


def _multiply_by_groups(a: jax.Array, b: jax.Array, sizes: jax.Array, recipe: Recipe) -> jax.Array:
    """Each row of `(rows, terms)` by its group's matrix in `(groups, columns, terms)`."""
    numbers = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
    lhs, rhs = _rounded_operands(a, b, recipe, (False, False))
    sums = jnp.zeros(())
    for part in _short_sums(lhs.data.shape[-1]):
        sums += _ragged_sums(lhs.data[..., part], rhs.data[..., part], sizes, numbers)
    column_scales = _column_scales(rhs, a, recipe)[:, 0]
    return sums * lhs.scales * column_scales.at[group_of_rows(sizes, len(a))].get(mode="fill", fill_value=0)


def _sum_within_groups(a: jax.Array, b: jax.Array, sizes: jax.Array, recipe: Recipe) -> jax.Array:
    """`(rows, terms)` by `(columns, terms)`, for each group of terms.

    Each group is first brought to the same size, or a rarely used expert would lose its gradient to the others'.
    """
    numbers = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [1], [])
    groups = group_of_rows(sizes, a.shape[-1])
    a_largest, b_largest = _largest(a, 0), _largest(b, 0)
    balanced_sizes = jnp.sqrt(a_largest[0]) * jnp.sqrt(b_largest[0])
    group_sizes = jnp.maximum(jax.ops.segment_max(balanced_sizes, groups, len(sizes)), _LEAST_MAXIMUM)
    divisor = group_sizes.at[groups].get(mode="clip")
    a, b = (x / divisor for x in _balanced(a, b, a_largest, b_largest))

    unmixed = dataclasses.replace(recipe, hadamard_size=0)  # a Hadamard transform would mix the groups
    lhs, rhs = _rounded_operands(a, b, unmixed, (True, True))
    ends, sums = jnp.cumsum(sizes), jnp.zeros(())
    for part in _short_sums(a.shape[-1]):
        sizes_in_part = jnp.diff(jnp.clip(ends, part.start, part.stop), prepend=part.start).astype(sizes.dtype)
        sums += _ragged_sums(lhs.data[:, part], rhs.data[:, part], sizes_in_part, numbers)
    factor = group_sizes[:, None, None]
    return sums * (lhs.scales * factor) * (rhs.scales.T * factor)


def _short_sums(terms: int) -> list[slice]:
    return [slice(start, min(start + LONGEST_SUM, terms)) for start in range(0, terms, LONGEST_SUM)]


def _ragged_sums(a: jax.Array, b: jax.Array, sizes: jax.Array, numbers: Any) -> jax.Array:
    return lax.ragged_dot_general(a, b, sizes, numbers, preferred_element_type=jnp.int32).astype(jnp.float32)


def _as_rows(x: jax.Array, contracting: Any, batch: Any) -> jax.Array:
    """`(batch, rows, terms)`. Both cuBLAS and a CPU are fast only with the contraction last."""
    return merged(x, batch, free_axes(x, contracting, batch), contracting)


def _largest(x: jax.Array, axis: int) -> jax.Array:
    """NaN where there is one. A CPU's maximum of floats may drop it."""
    return from_bits(jnp.max(lax.bitcast_convert_type(jnp.abs(x), jnp.uint32), axis, keepdims=True))


def _balanced(a: jax.Array, b: jax.Array, a_largest: jax.Array, b_largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Operands with the same product, in which each term has the same largest magnitude on both sides."""
    a_root, b_root = jnp.sqrt(a_largest), jnp.sqrt(b_largest)
    least = np.sqrt(_LEAST_MAXIMUM)
    return a * (b_root / jnp.maximum(a_root, least)), b * (a_root / jnp.maximum(b_root, least))


def _mixed_size(x: jax.Array, recipe: Recipe) -> int:
    """No larger than a short contraction needs."""
    return min(recipe.hadamard_size, 1 << (x.shape[-1] - 1).bit_length()) or 1


def _column_scales(rhs: Rows, a: jax.Array, recipe: Recipe) -> jax.Array:
    """The right operand's scales as a row. They also undo the transform's gain, which is its size."""
    return jnp.swapaxes(rhs.scales, -1, -2) / _mixed_size(a, recipe)


def _is_transposed(x: jax.Array, contracting: Sequence[int]) -> bool:
    return x.ndim - 1 not in contracting


def _rounded_operands(a: jax.Array, b: jax.Array, recipe: Recipe, were_transposed: Sequence[bool]) -> list[Rows]:
    operands = []
    for side, x in enumerate((a, b)):
        size = _mixed_size(x, recipe)
        mixed = _mixed(x, size)
        rounded = _round_rows(mixed, recipe.is_stochastic[side])
        # A GPU should transpose these bytes, and not all that leads to them.
        is_transposed = were_transposed[side] and size == 1
        data = scheduling.row_major(rounded.data.mT).mT if is_transposed else scheduling.row_major(rounded.data)
        operands.append(Rows(scheduling.contiguous_rows(data), rounded.scales))
        recipe.on_rounded(side, functools.partial(_before_and_after, x, operands[-1], size))
    return operands


def _before_and_after(x: jax.Array, rounded: Rows, size: int) -> tuple[jax.Array, ...]:
    """With the Hadamard transform undone, which shows what one large feature has cost the others."""
    groups = (rounded.data * rounded.scales).reshape(*x.shape[:-1], -1, size)
    unmixed = groups if size == 1 else jnp.matmul(groups, signed_hadamard(size).T / size, precision="highest")
    return x, unmixed.reshape(rounded.data.shape)[..., : x.shape[-1]], rounded.scales


@functools.partial(jax.jit, static_argnames="size")
def _mixed(x: jax.Array, size: int) -> jax.Array:
    if size == 1:
        return x
    x, matrix = padded(x, x.ndim - 1, size), signed_hadamard(size)
    groups = x.reshape(*x.shape[:-1], -1, size)

    def in_float32(groups: jax.Array) -> jax.Array:
        return scheduling.finished(jnp.matmul(groups, matrix, precision=lax.Precision.HIGHEST))

    def in_bfloat16(groups: jax.Array) -> jax.Array:
        """Half the bytes, and still several bits finer than the integers."""
        # XLA would merge all the transforms through the matrix that they share, into one that Triton can't tile.
        groups, own_matrix = scheduling.barrier([groups.astype(jnp.bfloat16), jnp.asarray(matrix, jnp.bfloat16)])
        return (groups @ own_matrix).astype(jnp.float32)

    return lax.platform_dependent(groups, cpu=in_float32, default=in_bfloat16).reshape(x.shape)


@functools.partial(jax.jit, static_argnames="is_stochastic")
def _round_rows(x: jax.Array, is_stochastic: bool) -> Rows:
    largest = jnp.maximum(_largest(x, -1), _LEAST_MAXIMUM)
    steps = x * (LARGEST / largest)
    if is_stochastic:
        steps = jnp.clip(jnp.floor(steps + noise.uniform(noise.content_noise(x, largest))), -LARGEST, LARGEST)
    return Rows(jnp.round(steps).astype(jnp.int8), largest / LARGEST)


def _sums(a: jax.Array, b: jax.Array) -> jax.Array:
    """`(batch, rows, terms)` by `(batch, columns, terms)`, as float32. A long sum is made in parts that fit int32."""
    parts = 1 << ((a.shape[-1] - 1) // LONGEST_SUM).bit_length()  # a power of two, as a sharded axis's pieces are
    a, b = (padded(x, 2, parts).reshape(*x.shape[:2], parts, -1) for x in (a, b))
    sums = lax.dot_general(a, b, (((3,), (3,)), ((0, 2), (0, 2))), preferred_element_type=jnp.int32)
    return jnp.sum(sums.astype(jnp.float32), axis=1)
