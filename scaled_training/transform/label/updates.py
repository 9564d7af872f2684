"""Refuses a step that changes the update of a 16-bit parameter after `dynamic_rescale` has rounded it."""

from collections.abc import Iterable

import jax.numpy as jnp

from ...core.storage import has_16_bits
from ...core.tracing.markers import ROUNDED_UPDATE
from ..flow import Flow, is_entrywise, through_moves
from ..program import Node, Step
from ..registry import Trait

WRAP_WHOLE_OPTIMIZER = (
    "The updates of 16-bit parameters are rounded stochastically, and whatever scales one afterwards loses it. "
    "Wrap the whole chain: st.optim.dynamic_rescale(optax.chain(...), policy)."
)


def check_updates(flow: Flow, arguments: Iterable[Node]) -> None:
    """An update may be chosen or zeroed on its way to its parameter, as `optax.MultiSteps` does, and nothing else."""
    rounded = [step.result for step in flow.steps if step.params.get("name") == ROUNDED_UPDATE]
    if not rounded:
        return
    parameters = flow.downstream(filter(has_16_bits, arguments), through_moves)
    casts = [step.result for step in flow.steps if step.has(Trait.CASTS) and step.inputs[0].has_type(jnp.bool)]
    switches = flow.downstream(casts, through_moves)

    def applies_it(step: Step) -> bool:
        return step.has(Trait.ADDS) and not parameters.isdisjoint(step.inputs)

    def keeps_it(step: Step) -> bool:
        is_switched = step.has(Trait.MULTIPLIES) and not switches.isdisjoint(step.inputs)
        return step.is_move or step.has(Trait.CHOOSES) or is_switched

    def passes(step: Step, operand: Node) -> bool:
        return is_entrywise(step, operand) and not applies_it(step)

    # One changed path is enough: clipping chooses between the update and a multiple of it.
    changed = flow.downstream([x for x in flow.downstream(rounded, passes) if not keeps_it(flow.maker[x])], passes)
    if any(applies_it(step) and not changed.isdisjoint(step.inputs) for step in flow.steps):
        raise ValueError(f"This step changes an update that dynamic_rescale has returned. {WRAP_WHOLE_OPTIMIZER}")
