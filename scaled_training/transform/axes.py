"""What each axis of a matmul's factors is for."""

import dataclasses
from typing import Any

from .program import Step
from .registry import Trait


@dataclasses.dataclass(frozen=True)
class FactorAxes:
    """A convolution's spatial axes are none of these. Only a ragged matmul's weights have `groups`."""

    contracted: tuple[int, ...]
    batch: tuple[int, ...]
    free: tuple[int, ...]
    groups: tuple[int, ...] = ()


def dimension_numbers(product: Step) -> Any:
    """A convolution's own, and otherwise `dot_general`'s."""
    if product.has(Trait.RAGGED):
        return product.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return product.params["dimension_numbers"]


def factor_axes(product: Step) -> list[FactorAxes]:
    """For the left factor, then the right one."""
    numbers = dimension_numbers(product)
    if product.has(Trait.CONVOLVES):
        return [FactorAxes((spec[1],), (), (spec[0],)) for spec in (numbers.lhs_spec, numbers.rhs_spec)]
    axes = []
    for node, contracted, batch, groups in zip(product.factors, *numbers, ((), _groups(product)), strict=True):
        taken = (*contracted, *batch, *groups)
        free = tuple(axis for axis in range(len(node.shape)) if axis not in taken)
        axes.append(FactorAxes(tuple(contracted), tuple(batch), free, groups))
    return axes


def has_a_vector(product: Step) -> bool:
    """Whether a factor has no free axis, so that the matmul is a weighted sum of the other."""
    return not all(axes.free for axes in factor_axes(product))


def ragged_axes(product: Step) -> list[int | None]:
    """For each factor, the axis that one list of group sizes divides, if any."""
    if not product.has(Trait.RAGGED) or len(product.inputs[2].shape) != 1:
        return [None, None]
    (axis,) = product.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
    lhs, rhs = factor_axes(product)
    partners = dict(zip((*lhs.contracted, *lhs.batch), (*rhs.contracted, *rhs.batch), strict=True))
    return [axis, partners.get(axis)]


def sums_within_groups(product: Step) -> bool:
    """Whether it sums each group's rows into a result of its own, as a `ragged_dot`'s weight gradient does."""
    return product.has(Trait.RAGGED) and factor_axes(product)[0].contracted == (ragged_axes(product)[0],)


def _groups(product: Step) -> tuple[int, ...]:
    if product.has(Trait.RAGGED):
        return tuple(product.params["ragged_dot_dimension_numbers"].rhs_group_dimensions)
    return ()
