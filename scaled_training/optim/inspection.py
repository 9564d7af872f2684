"""What an optimizer does with its state and with non-finite gradients, read from a trace of its update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from ..transform.flow import Flow
from ..transform.program import Node, Program, Step
from ..transform.registry import Trait
from ..transform.trace import flatten
from .moments import Slot


def _traced(function: Callable[..., Any], *args: Any) -> Program | None:
    try:
        return flatten(jax.make_jaxpr(function)(*args))
    except Exception:  # It needs arguments that only its caller has. A real fault shows when the update itself runs.
        return None


def looks_for_non_finite(update: Callable[[], Any]) -> bool:
    """Whether it tests for NaN or infinity, as `optax.zero_nans` and `optax.apply_if_finite` do."""
    program = _traced(update)
    return program is not None and any(
        step.has(Trait.FINDS_NON_FINITE) or (step.has(Trait.EQUALS) and step.inputs[0] is step.inputs[1])
        for step in program.all_steps()
    )


def least_bits(update: Callable[..., Any], params: Any, state: Any, slots: Sequence[Slot]) -> list[int]:
    """How many bits each leaf of the state needs. A type's name doesn't tell: Adamax and Yogi use Adam's.

    What isn't a decaying average keeps its rounding errors, and needs 32. A first moment that the second is computed
    from, as in AdaBelief, needs 16: its noise would be squared, and taken for the gradient's. If the update
    can't be traced, nothing is known to be an average.
    """

    def new_state(state: Any, params: Any) -> Any:
        # These are the extra arguments that Optax's own transforms take, such as its line searches.
        return update(params, state, params, value=0.0, grad=params, value_fn=_stand_in_loss)[1]

    program = _traced(new_state, state, params)
    if program is None or len(program.outputs) != len(slots):
        return [32] * len(slots)
    bits, flow, old = [0] * len(slots), Flow.of(program), program.inputs
    for index, slot in enumerate(slots):
        if slot.order is not None:
            sources = flow.upstream([program.outputs[index]])
            path = flow.downstream([old[index]], lambda step, _: not sources.isdisjoint(step.outputs))  # noqa: B023
            if not _is_decay(flow, path, old[index]):
                bits[index] = 32
            for other in range(len(slots)) if slot.order == 2 else ():
                if slots[other].order == 1 and slots[other].owner == slot.owner and old[other] in sources:
                    bits[other] = max(bits[other], 16)
    return bits


def _stand_in_loss(params: Any) -> jax.Array:
    return optax.tree.norm(params, squared=True)


def _is_decay(flow: Flow, path: set[Node], old: Node) -> bool:
    """Whether the steps from an old value to the new one are linear in it, and shrink it."""
    steps = {flow.maker[node] for node in path - {old}}

    def factor(step: Step) -> Node | None:
        others = [x for x in step.inputs if x not in path]
        return (
            others[0]
            if len(others) == 1 and (step.has(Trait.MULTIPLIES) or (step.has(Trait.DIVIDES) and step.inputs[0] in path))
            else None
        )

    factors = [node for node in map(factor, steps) if node is not None]
    is_linear = all(
        factor(step) or step.is_move or step.has(Trait.ADDS | Trait.NEGATES | Trait.CHOOSES) for step in steps
    )
    return is_linear and (not steps or any(x.literal != 1 for x in factors))
