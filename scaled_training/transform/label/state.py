"""Finds the results that are new versions of arguments: states, and averages that the caller will feed back.

Rounded to nearest like any other result, one would never move: each call's small change would be lost.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp

from ..boundary import Leaf
from ..program import Node, Program, Step
from ..registry import Family, family_of
from .flow import CARRY, Flow, is_linear

Sources = Mapping[Node, set[int]]


class Versions:
    def __init__(self, flow: Flow, program: Program, arguments: Sequence[Leaf], results: Sequence[Leaf], carry: bool):
        self._flow, self._program, self._arguments, self._results = flow, program, arguments, results
        # For a result in a state, the argument in the same slot of the state that it comes from.
        self.of_states = self._match_states() if any(leaf.slot for leaf in results) else {}
        # For another result, the argument that it updates, or None if other results have taken those.
        self.carried = self._find_carried() if carry else {}

    def _sources(self, indices: Sequence[int], passes: Callable[[Step, Node], bool]) -> Sources:
        """For each node, those of these arguments that reach it in the forward pass."""
        sources: dict[Node, set[int]] = collections.defaultdict(set, {self._program.inputs[i]: {i} for i in indices})
        steps = [step for step in self._flow.steps if not step.place.is_backward] if indices else []
        for step in steps * (1 + any(step.name == CARRY for step in steps)):
            given = (sources[x] for x in step.inputs if sources[x] and passes(step, x))
            *others, largest = sorted(given, key=len) or [set()]
            # Shared where nothing is added: a residual stream comes from every bias before it.
            union = largest if all(other is largest or other <= largest for other in others) else largest.union(*others)
            sources.update(dict.fromkeys(step.outputs, union))
        return sources

    def _match_states(self) -> dict[int, int]:
        """Each state comes from the one whose slots flow into its own. Counters weigh most: weights get copied."""
        slots = {(leaf.state, leaf.slot): i for i, leaf in enumerate(self._arguments) if leaf.slot}
        sources = self._sources(list(slots.values()), _is_forward)
        votes: dict[int | None, collections.Counter[int | None]] = collections.defaultdict(collections.Counter)
        for node, leaf in zip(self._program.outputs, self._results, strict=True):
            for index in sorted(sources[node]):
                if self._arguments[index].slot == leaf.slot:
                    votes[leaf.state][self._arguments[index].state] += 1 if node.has_type(jnp.inexact) else len(slots)
        # An NNX model's variables are one state, and one of them may be replaced outright.
        only = collections.Counter(slot for _, slot in slots)
        lone = {slot: index for (_, slot), index in slots.items() if only[slot] == 1}
        matches, stored_anew = {}, {s.outputs[0] for s in self._flow.steps if family_of(s) is Family.MARKERS}
        for index, leaf in enumerate(self._results):
            if leaf.slot and votes[leaf.state]:
                matches[index] = slots.get((votes[leaf.state].most_common(1)[0][0], leaf.slot))
            elif leaf.slot and self._program.outputs[index] not in stored_anew:
                matches[index] = lone.get(leaf.slot)
        return {result: argument for result, argument in matches.items() if argument is not None}

    def _find_carried(self) -> dict[int, int | None]:
        """A result may update an argument that it is computed from, that has its shape, and whose path ends its own.

        A bare array counts only beside a state: elsewhere `x + y` is no update of x.
        """
        inputs, has_state = self._program.inputs, any(leaf.slot for leaf in self._arguments)
        paths = {
            i: leaf.path
            for i, leaf in enumerate(self._arguments)
            if not leaf.slot and inputs[i].has_type(jnp.floating) and (leaf.path or has_state)
        }

        def candidates(sources: Sources) -> dict[int, list[int]]:
            return {
                result: [
                    i
                    for i in sorted(sources[node], key=lambda i: (-len(paths[i]), bool(self._arguments[i].stored), i))
                    if leaf.path[len(leaf.path) - len(paths[i]) :] == paths[i] and inputs[i].shape == node.shape
                ]
                for result, (node, leaf) in enumerate(zip(self._program.outputs, self._results, strict=True))
                if not leaf.slot
            }

        likely, possible = (candidates(self._sources(list(paths), passes)) for passes in (_adds, _is_forward))
        argument_of: dict[int, int] = {}
        taken: set[int] = set()
        for choices in (likely, possible):
            # An average of the parameters comes from them too, so the results with the least choice choose first.
            for result, indices in sorted(choices.items(), key=lambda item: len(item[1])):
                if result not in argument_of and (free := [index for index in indices if index not in taken]):
                    argument_of[result] = free[0]
                    taken.add(free[0])
        return {result: argument_of.get(result) for result in possible if possible[result]}

    def only_updates(self, argument: int, result: int) -> bool:
        """Whether the result is the argument plus a change, and no layer's output is part of it."""
        node = self._program.outputs[result]
        return node not in self._activations and node in self._flow.downstream([self._program.inputs[argument]], _adds)

    @functools.cached_property
    def _activations(self) -> set[Node]:
        products = [step.outputs[0] for step in self._flow.products if not step.place.is_backward]
        return self._flow.downstream(products, lambda step, x: x.size > 1 and not step.place.is_backward)


def _is_forward(step: Step, _: Node) -> bool:
    return family_of(step) not in (Family.BILINEAR, Family.COMPARES, Family.RANKS) or step.name in ("sort", "top_k")


def _adds(step: Step, operand: Node) -> bool:
    return is_linear(step, operand) and operand.shape == step.outputs[0].shape
