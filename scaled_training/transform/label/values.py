"""What each value is: a gradient, still as it was stored, or fit for one scale."""

from collections.abc import Mapping

import jax.numpy as jnp

from ...core.formats import Format
from ...core.tracing.markers import store_p
from ..boundary import Leaf
from ..flow import Carry, Flow, Link
from ..program import Node, Step
from ..registry import Family, Trait

_STAY_IN_RANGE = (
    Family.MOVES,
    Family.SELECTS,
    Family.ARITHMETIC,
    Family.RANKS,
    Family.REDUCES,
    Family.COLLECTIVES,
    Family.CUSTOM,
)


def find_gradients(flow: Flow) -> set[Node]:
    """What the backward pass computes. Moving a forward value makes no gradient of it."""
    gradients: set[Node] = set()
    for step in flow.steps:
        if gives_gradients(step, gradients):
            gradients.update(step.outputs)
    return gradients


def gives_gradients(step: Step, earlier_gradients: set[Node]) -> bool:
    moves_a_tensor = step.is_move and not isinstance(step, Carry) and step.inputs[0].size > 1
    return not earlier_gradients.isdisjoint(step.inputs) if moves_a_tensor else step.place.is_backward


def find_stored(flow: Flow, arguments: Mapping[Node, Leaf]) -> dict[Node, Format]:
    """Values that are an argument or the optimizer's store, unchanged, with the format that they came in."""
    stored = {node: leaf.stored for node, leaf in arguments.items() if leaf.stored}
    for step in flow.steps:
        format = _stored_format(step, stored)
        if format is not None:
            stored[step.result] = format.for_rank(len(step.result.shape))
    return stored


def _stored_format(step: Step, stored: Mapping[Node, Format]) -> Format | None:
    if step.origin.primitive is store_p:
        _, old, *_ = step.inputs
        return step.params["format"] or stored.get(old)
    if not step.keeps_values or step.has(Trait.SLICES | Trait.RESHAPES):
        return None
    sources = step.inputs if isinstance(step, Link) and not isinstance(step, Carry) else step.inputs[:1]
    formats = {stored.get(node) for node in sources}
    return formats.pop() if len(formats) == 1 else None


def find_scaled(flow: Flow, stored: Mapping[Node, Format]) -> set[Node]:
    """Tensors that fit one scale: stored values, matmuls, and what arithmetic makes of those alone."""
    scaled: set[Node] = set(stored)
    uniform: set[Node] = set()  # one number, broadcast

    def is_uniform(node: Node) -> bool:
        return node.size <= 1 or node in uniform

    for step in flow.steps:
        tensors = [node for node in step.inputs if node.has_type(jnp.inexact) and not is_uniform(node)]
        if step.is_product or (tensors and scaled.issuperset(tensors) and _stays_in_range(step, tensors)):
            scaled.update(node for node in step.outputs if node.is_tensor)
        elif step.inputs and all(map(is_uniform, step.inputs)) and step.family in (Family.MOVES, Family.ARITHMETIC):
            uniform.update(step.outputs)
    return scaled


def _stays_in_range(step: Step, tensors: list[Node]) -> bool:
    if step.has(Trait.DIVIDES):
        return step.inputs[1] not in tensors
    if step.has(Trait.POWER):
        return step.params["y"] > 0
    is_total = step.has(Trait.TOTALS) and step.result.size < step.inputs[0].size  # statistics are few, and precious
    return step.family in _STAY_IN_RANGE and not (is_total or isinstance(step, Carry))
