"""Recognizes values that are computed alike, whatever moves or checkpoints lie between."""

from collections.abc import Hashable

from ..flow import Carry, Flow, Slice
from ..program import Node, Step
from ..registry import Trait


class Numbering:
    """Called on two such nodes, it gives equal keys. It ignores most parameters, so it may also match near twins."""

    def __init__(self, flow: Flow) -> None:
        self._keys: dict[Node, Hashable] = {}
        self._numbers: dict[Hashable, int] = {}
        for step in flow.steps:
            for index, node in enumerate(step.outputs):
                self._keys[node] = self._key(step, index)

    def __call__(self, node: Node) -> Hashable:
        return str(node.literal) if node.is_literal else self._keys.get(node, node)

    def _key(self, step: Step, index: int) -> Hashable:
        """A number, or a string for what is made of literals alone."""
        inputs = step.inputs[:1] if isinstance(step, Carry) else step.inputs
        operands = tuple(map(self, inputs))
        if _is_transparent(step):
            # Where one branch gives a value, the others give constants in its place.
            return min(operands, key=lambda key: isinstance(key, str))
        size = None if step.is_product else step.outputs[index].size  # a matmul may be repeated chunk by chunk
        part = index, size, step.params.get("start_indices")
        recipe = step.name, isinstance(step, Carry), operands, part
        return self._numbers.setdefault(recipe, len(self._numbers)) if operands else str(recipe)


def _is_transparent(step: Step) -> bool:
    """A scan's slices count as their stack, since a backward scan slices what the forward one stacked."""
    if isinstance(step, Slice):
        return True
    return step.is_move and not (isinstance(step, Carry) or step.has(Trait.SLICES))
