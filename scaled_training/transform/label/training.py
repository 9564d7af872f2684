"""Finds the part of a program that trains. Nothing outside it may change a gradient."""

from ..flow import Flow
from ..program import Node
from .twins import Twins


def find_training(flow: Flow, live: set[Node], twins: Twins) -> set[Node]:
    """The live nodes of the backward passes, and all that they depend on.

    A linear loss's gradient doesn't read the last forward product. That counts too, as its twins take its formats.
    """
    backward = [step for step in flow.steps if step.place.is_backward]
    training = flow.ancestors(node for step in backward for node in step.outputs if node in live)
    unread = []
    for step in backward:
        if step.is_product and step.result in live and twins.is_certain(step):
            results = [twin.step.result for twin in twins.of(step)]
            unread += results[:1] if training.isdisjoint(results) else []
    return training | flow.ancestors(unread) if unread else training
