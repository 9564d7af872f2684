"""Finds the part of a program that trains, and the optimizer that follows it."""

from ..flow import Carry, Flow
from ..program import Node, Program, Step
from .twins import Twins


def find_training(flow: Flow, live: set[Node], twins: Twins) -> set[Node]:
    """The live nodes of the outermost backward passes, and all that they depend on. Nothing else may change a gradient.

    A gradient may not read a forward matmul's result: a linear loss's last one, or one that it recomputes. Those count
    too, as their backward matmuls take their formats.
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


def find_optimizer(flow: Flow, program: Program, gradients: set[Node], training: set[Node]) -> set[Node]:
    """What is computed from a finished gradient, and what is mixed into that or stored beside it: a preconditioner.

    The next iteration of a loop over training steps starts afresh.
    """
    following = flow.downstream(gradients, _follows) - gradients
    if not following:
        return following
    matrix_shapes = {node.shape for node in program.inputs if len(node.shape) > 1}
    new_state = [node for node in program.outputs if node.shape in matrix_shapes]
    return following | (flow.upstream([*following, *new_state], _follows) - training)


def _follows(step: Step, operand: Node) -> bool:
    if isinstance(step, Carry) and operand is step.fed_back:
        return False
    return not (step.place.is_differentiated or step.place.is_backward)
