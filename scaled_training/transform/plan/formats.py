"""The formats of each matmul, and of what lies between matmuls."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ...core.formats import BFLOAT16, FLOAT16, FLOAT32, INT8, Format
from ...core.hardware import CHIPS, chip_named
from ...core.policy import Policy
from ..axes import factor_axes, has_a_vector
from ..label import Labels, Need, Role
from ..program import Node, Step
from ..registry import Trait
from .rows import row_axes
from .steps import Operand, Product


@dataclasses.dataclass(frozen=True)
class Remedy:
    """What a matmul that has a need gets.

    Attributes:
      reason: what `st.plan` says.
      least: the format that operands get, if the policy's has fewer bits.
      is_essential: whether the matmul is wrong without it. Only an override that names that very layer lifts it then.
      follows_activations: whether forward operands take the policy's `activations` instead, which may be finer.
      wide_result: whether the forward result is float32.
      is_exact: whether it must use all of float32's bits.
      applies: whether the remedy is for this matmul, which may be the one with the need or one of its backward matmuls.
    """

    reason: str
    least: Format
    is_essential: bool = False
    follows_activations: bool = False
    wide_result: bool = False
    is_exact: bool = False
    applies: Callable[[Step, Role], bool] = lambda product, role: True


def _is_forward(product: Step, role: Role) -> bool:
    """An error in an angle or a count is amplified. One in its gradient is not."""
    return not product.place.is_backward


def _has_no_weights(product: Step, role: Role) -> bool:
    return not role.parameter


_EXACT: Any = {"is_essential": True, "wide_result": True, "is_exact": True, "applies": _is_forward}

# Which matmuls get more bits. The first remedy that applies is taken, so the widest come first.
REMEDIES = {
    Need.OPTIMIZER: Remedy("follows the gradient", FLOAT32, is_essential=True),
    Need.REQUEST: Remedy("asks for precision", FLOAT32, is_essential=True),
    Need.INTEGER: Remedy("becomes an integer", FLOAT32, **_EXACT),
    Need.ANGLE: Remedy("feeds a sine", FLOAT32, **_EXACT),
    Need.RANKING: Remedy("feeds a ranking", BFLOAT16, follows_activations=True, wide_result=True),
    Need.SOFTMAX: Remedy("feeds a softmax", BFLOAT16),
    Need.PROBABILITIES: Remedy("averages with a softmax", BFLOAT16, applies=_has_no_weights),
    Need.LAST_LAYER: Remedy("is the last layer", BFLOAT16),
    Need.COMBINES_ROWS: Remedy("may sum over tokens", BFLOAT16),
}


def between_products(policy: Policy) -> Format:
    """bfloat16 needs no measuring, and is far finer than 8-bit operands."""
    if policy.operands.bits <= 8 and policy.activations == FLOAT16:
        return BFLOAT16
    return policy.activations


def plan_product(step: Step, labels: Labels) -> tuple[Product, Role]:
    """Where a backward matmul may belong to several layers, the widest of them decides."""
    options = [(_plan_product(step, labels, role), role) for role in labels.roles(step)]
    return max(options, key=lambda option: _width(option[0].formats[0]))


def _width(format: Format) -> tuple[int, int]:
    return format.bits, format.grid.mantissa_bits


def _plan_product(step: Step, labels: Labels, role: Role) -> Product:
    policy = role.policy
    remedies = [remedy for need, remedy in REMEDIES.items() if need in role.needs and remedy.applies(step, role)]
    formats, reason = _choose_formats(step, labels, role, remedies)
    lhs, rhs = (
        Operand(
            format,
            row_axes(step, side, format, role, labels),
            is_stochastic=policy.stochastic_gradients and step.factors[side] in labels.gradients,
        )
        for side, format in enumerate(formats)
    )
    is_wide = (_is_forward(step, role) and any(remedy.wide_result for remedy in remedies)) or _is_written_wide(
        step, labels, role
    )
    return step.as_a(
        Product,
        parameter=role.parameter,
        module=role.module,
        operands=(lhs, rhs),
        result_format=FLOAT32 if is_wide else _result_format(step, lhs.format, policy),
        reason=reason,
        is_exact=any(remedy.is_exact for remedy in remedies),
        is_optimizers=Need.OPTIMIZER in role.needs,
        is_for_speed=policy.tuned_for is not None,
        gives_scores=Need.SOFTMAX in role.needs and step not in labels.layers,
        gives_weight_gradient=role.gives_weight_gradient,
        early_operand=_early_operand(step, labels),
        aligned_operand=_aligned_operand(step, labels),
        balances=step.place.is_backward and role.weight is None,
        hadamard_size=policy.hadamard_size if _mixes_terms(step, lhs.format, role) else 0,
    )


def _choose_formats(step: Step, labels: Labels, role: Role, remedies: list[Remedy]) -> tuple[list[Format], str]:
    """The operands' formats, and the reason for them."""
    formats, reason = _formats_by_policy(step, labels, role), role.chosen_by or "policy"
    remedy = next((remedy for remedy in remedies if not _is_lifted(remedy, role)), None)
    if remedy is not None:
        # The user's choice of a wider policy never gives a matmul less than it had.
        policy = role.default if _widens(role) else role.policy
        is_finer = remedy.follows_activations and _is_forward(step, role)
        least = policy.activations if is_finer else remedy.least
        if policy.operands.bits < remedy.least.bits and _width(formats[0]) < _width(least):
            return [least, least], remedy.reason
    if formats[0].bits > 8:
        return formats, reason
    if step.has(Trait.RAGGED) and len(step.inputs[2].shape) > 1:
        return [BFLOAT16] * 2, "has a batch of group sizes"
    if formats[0] == INT8 and not _has_integer_kernel(step):
        return [BFLOAT16] * 2, "has no int8 form"
    if role.policy.tuned_for is not None and (drawback := _drawback(step, role, formats[0])):
        return [BFLOAT16] * 2, drawback
    return formats, reason + _emulation_note(step, formats[0], role.policy)


def _widens(role: Role) -> bool:
    return bool(role.chosen_by) and role.policy.operands.bits > role.default.operands.bits


def _is_lifted(remedy: Remedy, role: Role) -> bool:
    # A block's only matmul may be an angle, which has no parameter and is no layer.
    if role.is_named_alone and (role.parameter or not _widens(role)):
        return True
    return bool(role.chosen_by) and not (remedy.is_essential or _widens(role))


def _drawback(step: Step, role: Role, format: Format) -> str | None:
    """Why 8 bits would not make the matmul faster, on the chip that `Policy.auto` was given."""
    chip, (inputs, outputs) = chip_named(role.policy.tuned_for or ""), role.weight_sides
    if step.has(Trait.CONVOLVES) or not chip.has_kernel(format, step.has(Trait.RAGGED)):
        return "has no 8-bit kernel"
    return "is too small to gain" if inputs * outputs < chip.break_even * (inputs + outputs) else None


def _emulation_note(step: Step, format: Format, policy: Policy) -> str:
    """Says where a matmul has the error of 8 bits, but not their speed, although the chip has such units."""
    if step.has(Trait.CONVOLVES) or (step.has(Trait.RAGGED) and format.block):
        return "; at bfloat16's speed"
    slow = [chip.name for chip in CHIPS if chip.multiplies(format) and not chip.has_kernel(format, is_ragged=True)]
    if step.has(Trait.RAGGED) and slow and policy.tuned_for is None:
        return f"; at bfloat16's speed on {' and '.join(slow)}"
    return ""


def _has_integer_kernel(step: Step) -> bool:
    """A convolution has none, and nor has a ragged matmul that is more than one stack of matrices."""
    if not step.has(Trait.RAGGED):
        return not step.has(Trait.CONVOLVES)
    lhs, rhs = factor_axes(step)
    return all(len(axes.free) == len(axes.contracted) == 1 and not axes.batch for axes in (lhs, rhs))


def _mixes_terms(step: Step, format: Format, role: Role) -> bool:
    """Where outliers cost most: features for integers, and examples for the blocks of 4-bit recipes."""
    return not step.place.is_backward if format == INT8 else role.sums_over_examples


def _formats_by_policy(step: Step, labels: Labels, role: Role) -> list[Format]:
    lhs, rhs = (_operand_format(node, labels, role) for node in step.factors)
    if lhs.dtype == rhs.dtype and rhs.grid.partner is not None:
        rhs = Format(rhs.grid.partner, rhs.block_size)
    return [lhs, rhs]


def _operand_format(node: Node, labels: Labels, role: Role) -> Format:
    if node in labels.gradients:
        return role.policy.gradient_operands
    if node is role.weight and not role.weight_has_rival and role.policy.weight_operands:
        return role.policy.weight_operands
    return role.policy.operands


def _is_written_wide(step: Step, labels: Labels, role: Role) -> bool:
    """Whether a 16-bit result would save nothing: it leaves as float32, or is far smaller than an operand."""
    leaves_as_it_is = step.result in labels.demands_on(step.result).returned and not role.gives_weight_gradient
    return leaves_as_it_is or step.result.size == 1 or has_a_vector(step)


def _result_format(step: Step, operands: Format, policy: Policy) -> Format:
    if FLOAT32 in (operands, policy.activations):
        return FLOAT32
    if operands == FLOAT16:  # the result has no measured scale yet, but cuDNN writes nothing else
        return FLOAT16 if step.has(Trait.CONVOLVES) else FLOAT32
    is_fine_enough = operands.bits <= 8 or BFLOAT16 in (operands, between_products(policy))
    return BFLOAT16 if is_fine_enough and not step.result.has_type(jnp.float16) else FLOAT32


def _aligned_operand(step: Step, labels: Labels) -> int:
    """The first gradient, as its format has the most range."""
    return 0 if step.factors[0] in labels.gradients else 1


def _early_operand(step: Step, labels: Labels) -> int:
    """A weight is ready first, and a gradient last."""
    lhs, rhs = ((node in labels.gradients, node not in labels.weights) for node in step.factors)
    return 0 if lhs < rhs else 1
