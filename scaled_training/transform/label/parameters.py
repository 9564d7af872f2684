"""Finds the parameters that each step works for, and the forward product that each backward one differentiates.

NNX puts no module names on the name stack, so there a parameter's path is a matmul's only name.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...core.paths import Path
from ..boundary import Leaf
from ..program import Node, Step
from ..registry import Family, family_of
from .flow import CARRY, PASS, Flow, is_entrywise, is_linear, is_move, is_product


class Twin(NamedTuple):
    """A forward product, and the operand of it whose gradient a backward product gives."""

    step: Step
    operand: Node


class Owners:
    def __init__(self, flow: Flow, arguments: Mapping[Node, Leaf], results: Mapping[Node, Leaf]) -> None:
        self._flow, self._results = flow, results
        self.leaves = _versions(flow, arguments)
        self.modules = self._name_modules()
        self._numbers = _number_values(flow)
        forward = [step for step in flow.products if not step.place.is_backward]
        alike, self._readers = collections.defaultdict(list), collections.defaultdict(list)
        for step in forward:
            alike[self._number(step.outputs[0])].append(step)
            for shared, other in (step.factors, step.factors[::-1]):
                self._readers[self._number(shared)].append(Twin(step, other))
        self.copies = {step: group for group in alike.values() for step in group}  # a product and its recomputations
        self.twins = {step: self._twins(step) for step in flow.products if step.place.is_backward}
        for step in [step for step, twins in self.twins.items() if not twins]:  # the gradient of a backward product
            operands = set(map(self._number, step.factors))
            sharing = (twins for s, twins in self.twins.items() if operands.intersection(map(self._number, s.inputs)))
            self.twins[step] = [Twin(twin.step, step.outputs[0]) for twins in sharing for twin in twins]

    def read_by(self, step: Step) -> list[Leaf]:
        """The likeliest owner first: a declared parameter, or else the right-hand operand."""
        leaves = [leaf for node in reversed(step.inputs) for leaf in self.leaves.get(node, ())]
        return sorted(leaves, key=lambda leaf: not leaf.is_parameter)

    def _name_modules(self) -> dict[Step, Path]:
        """Attention multiplies what `attn/query` made by what `attn/key` made, so that product belongs to `attn`."""
        makers: dict[Node, Path] = {}
        modules = {}
        for step in self._flow.steps:
            paths = [makers[node] for node in step.inputs if node in makers]
            if is_product(step) and (leaves := self.read_by(step)):
                makers[step.outputs[0]] = tuple("/".join(leaves[0].path).split("/"))[:-1]
            elif paths:
                makers.update(dict.fromkeys(step.outputs, shared := _common_start(*paths)))
                if is_product(step) and len(paths) == 2:
                    modules[step] = shared
        return modules

    def _number(self, node: Node) -> Any:
        return self._numbers.get(node, node)

    def _sharing(self, step: Step) -> list[Twin]:
        return [twin for node in step.inputs for twin in self._readers[self._number(node)]]

    def _twins(self, step: Step) -> list[Twin]:
        """The gradient of `x @ w` multiplies x or w again. Where several products read it, more evidence decides."""
        siblings = [s for x in step.factors for s in self._flow.readers[x] if s.place.is_backward and is_product(s)]
        evidence: list[Callable[[Twin], Any]] = [
            lambda twin: twin.operand.size == step.outputs[0].size,
            lambda twin: twin.step.place.layer == step.place.layer,
            lambda twin: any(leaf.is_differentiated for leaf in self.leaves.get(twin.operand, ())),
            lambda twin: twin.step.source(frames=8) == step.source(frames=8),
            lambda twin: self._agreement(step, twin),
            lambda twin: any(twin.step is t.step for s in siblings if s is not step for t in self._sharing(s)),
        ]
        twins = self._sharing(step)
        for weigh in evidence:
            if len({self.copies[twin.step][0] for twin in twins}) > 1:
                scores = list(map(weigh, twins))
                twins = [twin for twin, score in zip(twins, scores, strict=True) if score == max(scores)]
        return twins

    def _agreement(self, step: Step, twin: Twin) -> int:
        """How many last keys the twin's operand shares with a result that the gradient goes into, entry by entry."""
        names = [leaf.path[::-1] for leaf in self.leaves.get(twin.operand, ())]
        reached = self._flow.downstream(step.outputs if names else (), is_entrywise)
        paths = [self._results[node].path[::-1] for node in reached if node in self._results]
        return max((len(_common_start(name, path)) for name in names for path in paths), default=0)


def _common_start(*paths: Path) -> Path:
    return tuple(keys[0] for keys in itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False)))


def _versions(flow: Flow, arguments: Mapping[Node, Leaf]) -> dict[Node, tuple[Leaf, ...]]:
    """The named or differentiated arguments that each node is a version of: transposed, sliced, normalized."""
    leaves: dict[Node, tuple[Leaf, ...]] = {
        node: (leaf,)
        for node, leaf in arguments.items()
        if node.has_type(jnp.floating) and (leaf.path or leaf.is_differentiated)
    }
    activations: set[Node] = set()
    for step in flow.steps:
        sources: Collection[Node] = ()
        mixed_in = [x for x in step.inputs if x in activations and x.size > 1 and x.has_type(jnp.inexact)]
        if step.name == "mul" and any(x in leaves and x not in mixed_in and is_linear(step, x) for x in step.inputs):
            mixed_in = []  # a weight that a smaller activation modulates
        if is_move(step) or family_of(step) is Family.COLLECTIVES:
            sources = step.inputs if step.name == PASS else step.inputs[:1]
        elif not (is_product(step) or step.place.is_backward) and step.outputs:
            joins = step.name in ("concatenate", "stack", "pad")  # a bias or a gain that is broadcast is used up
            sources = [x for x in step.inputs if joins or x.shape == step.outputs[0].shape]
            sources = sources if not mixed_in or (step.name == "mul" and min(x.size for x in step.inputs) == 1) else []
        if found := tuple(dict.fromkeys(leaf for x in sources for leaf in leaves.get(x, ()))):
            leaves.update(dict.fromkeys(step.outputs, found))
        merges = all(any(leaf.is_parameter for leaf in leaves.get(x, ())) for x in step.factors)  # as LoRA's factors do
        makes_one = step.name == "gather" or (is_product(step) and not merges)
        if (mixed_in or makes_one) and not step.place.is_backward:
            activations.update(step.outputs)
    return leaves


def _number_values(flow: Flow) -> dict[Node, Any]:
    """Gives the same number to values that are computed alike, whatever moves or checkpoints lie between."""
    numbers: dict[Node, Any] = {}
    known: dict[Any, int] = {}
    for step in flow.steps:
        inputs = step.inputs[:1] if step.name == CARRY else step.inputs
        operands = tuple(str(x.constant) if x.is_literal else numbers.get(x, x) for x in inputs)
        for index, node in enumerate(step.outputs):
            if step.name in (CARRY, "slice", "split", "unstack", "dynamic_slice", "gather") or not is_move(step):
                key = step.name, operands, index, node.size, step.params.get("start_indices")
                numbers[node] = known.setdefault(key, len(known)) if operands else str(key)
            else:  # where one branch gives a value, the others give constants, which are strings here
                numbers[node] = min(operands, key=lambda number: isinstance(number, str))
    return numbers
