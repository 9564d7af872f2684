"""Finds the forward values that a backward pass computes again. They must come out as they did the first time."""

import dataclasses

from ..flow import Flow, Link
from ..program import Node
from .numbering import Numbering
from .values import gives_gradients


def mark_recomputed(flow: Flow, number: Numbering) -> None:
    """A custom backward rule may repeat forward steps. This gives them the place that `jax.checkpoint` would."""
    forward = {number(node) for step in flow.steps if not step.place.is_backward for node in step.outputs}
    gradients: set[Node] = set()
    for step in flow.steps:
        if not gives_gradients(step, gradients):
            continue
        reads_forward_values = gradients.isdisjoint(step.inputs) and not all(x.is_literal for x in step.inputs)
        if reads_forward_values and not isinstance(step, Link) and forward.issuperset(map(number, step.outputs)):
            step.place = dataclasses.replace(
                step.place, is_backward=False, is_outermost_backward=False, is_recomputed=True
            )
        else:
            gradients.update(step.outputs)


def find_recomputed_from(flow: Flow) -> set[Node]:
    """What a recomputation starts from, and the entrywise sources of that. None of them may be saved in fewer bits."""
    recomputed = [step for step in flow.steps if step.place.is_recomputed]
    own = {node for step in recomputed for node in step.outputs}
    starts = {node for step in recomputed for node in step.inputs} - own
    return flow.upstream(starts, lambda step, _: not step.is_product)
