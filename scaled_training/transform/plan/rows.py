"""Which entries of an operand share a scale. In 8 bits it is one row's, so that no example affects another."""

from ...core.formats import Format
from ..axes import FactorAxes, factor_axes, sums_within_groups
from ..label import Labels, Role
from ..program import Node, Step
from ..registry import Trait
from .steps import Product


def row_axes(step: Step, side: int, format: Format, role: Role, labels: Labels) -> tuple[int, ...] | None:
    """The axes that one scale of this factor spans, or None for one scale in all.

    Each tensor is quantized once. So a weight's gradient takes the rows that the other two matmuls have, although it
    sums over them, and `emit` aligns their scales.
    """
    node, axes = step.factors[side], factor_axes(step)[side]
    if not _takes_row_scales(step, format, role, labels) or _is_shared_by_examples(node, axes, role):
        return None
    if not step.place.is_backward:
        return axes.contracted
    is_gradient_beside_a_weight = node in labels.gradients and role.weight is not None
    return axes.contracted if is_gradient_beside_a_weight else axes.free


def has_row_scales(product: Product) -> bool:
    """Whether its result has more than one scale. A convolution multiplies dequantized values."""
    if product.has(Trait.CONVOLVES):
        return False
    if sums_within_groups(product) and any(operand.row_axes is not None for operand in product.operands):
        return True
    for operand, axes in zip(product.operands, factor_axes(product), strict=True):
        if operand.row_axes is not None and not set(operand.row_axes).issuperset((*axes.batch, *axes.free)):
            return True
    return False


def _takes_row_scales(step: Step, format: Format, role: Role, labels: Labels) -> bool:
    """A float16 matmul among 8-bit ones does too, such as a router's. A float16 convolution can't."""
    if format.ceiling is None or format.is_rounded_by_product:
        return False
    if format.bits == 8:
        return True
    return labels.policy.operands.bits <= 8 and not step.has(Trait.CONVOLVES)


def _is_shared_by_examples(node: Node, axes: FactorAxes, role: Role) -> bool:
    """A weight keeps one scale, which serves its forward and its backward matmul alike."""
    return bool(axes.groups) or (node is role.weight and role.weight_is_certain)
