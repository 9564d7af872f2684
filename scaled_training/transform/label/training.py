"""Finds the part of a program that trains. Nothing outside it may change a gradient."""

from ..flow import Flow
from ..program import Node
from .twins import Twins


def find_training(flow: Flow, live: set[Node], twins: Twins) -> set[Node]:
    """The live nodes of the outermost backward passes, and all that they depend on.

    A gradient may not read a forward product: a linear loss's last one, or one that it recomputes. Those count too, as
    their twins take their formats.
    """
    backward = [step for step in flow.steps if step.place.is_outermost_backward]
    training = flow.ancestors(node for step in backward for node in step.outputs if node in live)
    unread = []
    for step in flow.products:
        if step.result not in training:
            continue
        relatives = twins.copies(step) if step.place.is_recomputed else [twin.step for twin in twins.of(step)]
        originals = [relative.result for relative in relatives if not relative.place.is_recomputed]
        if originals and training.isdisjoint(originals) and twins.is_certain(step):
            unread.append(originals[0])
    return training | flow.ancestors(unread) if unread else training
