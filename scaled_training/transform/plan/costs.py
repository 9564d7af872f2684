"""The cost model that decides which activations are saved for the backward pass. It counts bytes of device memory.

Saving a value costs its bytes. Recomputing one costs nothing if XLA does so inside the kernel that reads it, and
otherwise what its own kernel reads. `cut` then finds the cheapest values to save.
"""

import enum
from collections.abc import Sequence

import jax.numpy as jnp

from ..program import Node, Step
from ..registry import Family, Trait
from .draft import Draft
from .steps import Bound, Measure, Norms, Product, Quantize

_ENTRYWISE = (Family.MOVES, Family.SELECTS, Family.ARITHMETIC, Family.SMOOTH, Family.SENSITIVE, Family.COMPARES)


class Wait(enum.Enum):
    """Where a saved value waits for the backward pass."""

    BRIEFLY = enum.auto()  # inside the backward half of a `remat`, which has only just recomputed it
    IN_PLACE = enum.auto()  # where it was written, until the backward pass
    IN_A_STACK = enum.auto()  # a scan copies it there, and out again


def cost_of_keeping(node: Node, is_written: bool, draft: Draft) -> int:
    """A value that would have stayed inside a kernel has to be written too. That settles a tie."""
    size = node.size * draft.copies[node].dtype.itemsize if node in draft.copies else draft.bytes(node)
    return max(size if is_written else size + size // 4, 1)


def find_written(steps: Sequence[Step], draft: Draft) -> set[Node]:
    """The values that the forward pass writes to memory in any case: what enters or leaves a kernel of its own."""
    written = set(draft.streams)
    for step in steps:
        if not _is_fused(step) and step.family is not Family.REDUCES and not isinstance(step, Measure | Norms | Bound):
            written.update(step.outputs, step.inputs)
    return written


def find_recomputable(steps: Sequence[Step], draft: Draft, wait: Wait) -> set[Node]:
    """The values that cost less to compute again than to save."""
    recomputable: set[Node] = set()
    # A scan would stack a copy of every layer's weight.
    operands = {node for node, is_weight in draft.kept_operands.items() if not (is_weight and wait is Wait.IN_A_STACK)}
    never = draft.streams | operands
    for step in steps:
        if not step.place.is_differentiated or step.origin.has_effects:
            continue
        if _is_fused(step) and not _finds_a_maximum(step):
            recomputable.update(step.outputs)
        elif isinstance(step, Product) and not step.is_for_speed and _is_cheaper_to_multiply(step, wait):
            recomputable.update(step.outputs)
            never.update(step.inputs)  # so that it comes out the same
    return recomputable - never


def find_ready_weights(steps: Sequence[Step], wait: Wait) -> list[Node]:
    """Quantized weights that the backward pass reads too soon for their memory to matter: a `remat`'s, and the last.

    To use one as it is costs nothing. To quantize it again would also gather it again, if it is sharded.
    """
    products = [step for step in steps if isinstance(step, Product) and step.place.is_differentiated]
    soon_read = products if wait is Wait.BRIEFLY else products[-1:]
    return [step.factors[step.early_operand] for step in soon_read if step.parameter]


def _is_fused(step: Step) -> bool:
    return isinstance(step, Quantize) or (step.family in _ENTRYWISE and not step.has(Trait.UNFUSED))


def _is_cheaper_to_multiply(product: Product, wait: Wait) -> bool:
    """Only attention scores may be, as their operands are saved anyway. Recomputing a layer is left to `remat`."""
    if not product.gives_scores or wait is Wait.BRIEFLY:
        return False
    return wait is Wait.IN_A_STACK or product.result.size > sum(node.size for node in product.factors)


def _finds_a_maximum(step: Step) -> bool:
    """It compares a tensor with a reduction of it. After one bit's difference in a recomputation, none would match."""
    if not step.has(Trait.EQUALS):
        return False
    sizes = {node.size for node in step.inputs if node.has_type(jnp.floating) and not node.is_literal}
    return len(sizes) > 1
