"""The formats of each product, and of what lies between products."""

import dataclasses

import jax.numpy as jnp

from ...core.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, Format
from ...core.policy import Policy
from ..label import Labels, Role
from ..label.needs import Need
from ..program import Node, Step

_REASONS = {
    Need.PROBABILITIES: "averages with a softmax",
    Need.SOFTMAX: "feeds a softmax",
    Need.RANKING: "feeds a ranking",
    Need.ANGLE: "feeds a sine",
    Need.REQUEST: "asks for precision",
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A product's formats. `result` is the type that it writes; its scale is the product of its operands'."""

    lhs: Format
    rhs: Format
    result: Format
    reason: str
    need: Need
    gives_weight_gradient: bool
    waits: int  # the operand that is likely to be ready long before the other
    stochastic: tuple[bool, ...]  # for each operand
    hadamard_size: int


def between_products(policy: Policy) -> Format:
    """bfloat16 needs no measuring, and is far finer than 8-bit operands."""
    return BFLOAT16 if policy.operands.bits <= 8 and policy.activations == FLOAT16 else policy.activations


def choose(step: Step, labels: Labels) -> tuple[Choice, Role]:
    """Where a backward product may belong to several layers, the widest of them decides."""
    options = [(_choose(step, labels, role), role) for role in labels.roles(step)]
    return max(options, key=lambda option: (option[0].lhs.bits, option[0].lhs == FLOAT16))


def _choose(step: Step, labels: Labels, role: Role) -> Choice:
    policy, need = role.policy, role.need
    # An error in an angle is amplified. One in its gradient is not.
    if (need is Need.ANGLE and step.place.is_backward) or (need is Need.PROBABILITIES and role.parameter):
        need = Need.NOTHING
    lhs, rhs = (_operand_format(x, labels, role) for x in step.factors)
    if lhs.dtype == rhs.dtype == E5M2.dtype:  # no accelerator multiplies E5M2 by E5M2
        rhs = Format(E4M3.dtype, rhs.block_size)
    reason = role.chosen_by or "policy"
    if not role.chosen_by and need and lhs.bits < (32 if need >= Need.ANGLE else 16):
        lhs = rhs = FLOAT32 if need >= Need.ANGLE else policy.activations if need is Need.RANKING else BFLOAT16
        reason = _REASONS[need]

    leaves_as_it_is = step.outputs[0] in labels.returned and not role.gives_weight_gradient
    if FLOAT32 in (lhs, policy.activations) or need >= Need.RANKING or leaves_as_it_is or step.outputs[0].size == 1:
        result = FLOAT32
    elif lhs == FLOAT16:  # its result has no measured scale yet, but cuDNN writes nothing else
        result = FLOAT16 if step.name == "conv_general_dilated" else FLOAT32
    else:
        is_fine_enough = lhs.bits <= 8 or BFLOAT16 in (lhs, between_products(policy))
        result = BFLOAT16 if is_fine_enough and not step.outputs[0].has_type(jnp.float16) else FLOAT32
    waits = min(1, 0, key=lambda i: (step.inputs[i] in labels.gradients, step.inputs[i] not in labels.weights))
    stochastic = tuple(policy.stochastic_gradients and x in labels.gradients for x in step.factors)
    mixed = policy.hadamard_size if role.sums_over_examples else 0
    return Choice(lhs, rhs, result, reason, need, role.gives_weight_gradient, waits, stochastic, mixed)


def _operand_format(node: Node, labels: Labels, role: Role) -> Format:
    if node in labels.gradients:
        return role.policy.gradient_operands
    return (node is role.weight and role.policy.weight_operands) or role.policy.operands
