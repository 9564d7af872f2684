"""Finds the results that the caller will pass back in as arguments: states, and running averages.

Those must be rounded stochastically. Rounded to nearest, they would lose each call's small change, and never move.
"""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp

from ..boundary import Leaf
from ..flow import Carry, Flow, Passes, is_linear
from ..program import Node, Program, Step
from ..registry import Family, Trait

# For each node, the numbers of the arguments that it is computed from.
Sources = Mapping[Node, set[int]]


class Versions:
    """Matches each result to the argument that it updates. Both are given by their indices among the leaves.

    Attributes:
      of_states: for a leaf of a returned state, the leaf at the same place in the state that was passed in.
      carried: for a result outside a state, the argument that it may update; None if other results match those better.
      fed_back: the results of both kinds.
    """

    def __init__(self, flow: Flow, program: Program, arguments: Sequence[Leaf], results: Sequence[Leaf]) -> None:
        self._flow, self._program, self._arguments, self._results = flow, program, arguments, results
        self.of_states = self._match_states() if any(leaf.slot for leaf in results) else {}
        self.carried = self._find_carried() if any(leaf.stored for leaf in arguments) else {}
        self.fed_back = [index for index, leaf in enumerate(results) if leaf.slot or index in self.carried]

    def only_updates(self, argument: int, result: int) -> bool:
        """Whether the result is the argument plus a change, and no layer's output is part of it."""
        node = self._program.outputs[result]
        return node not in self._activations and node in self._flow.downstream([self._program.inputs[argument]], _adds)

    @functools.cached_property
    def _activations(self) -> set[Node]:
        products = [step.result for step in self._flow.products if not step.place.is_backward]
        return self._flow.downstream(products, lambda step, x: x.size > 1 and not step.place.is_backward)

    def _sources(self, arguments: Iterable[int], passes: Passes) -> Sources:
        """Which of these arguments reach each node, outside the backward pass."""
        sources: dict[Node, set[int]] = collections.defaultdict(set)
        for index in arguments:
            sources[self._program.inputs[index]] = {index}
        steps = [step for step in self._flow.steps if not step.place.is_backward] if sources else []
        has_loops = any(isinstance(step, Carry) for step in steps)
        for step in steps + steps if has_loops else steps:  # the second round follows what is fed back
            reaching = [sources[node] for node in step.inputs if sources[node] and passes(step, node)]
            sources.update(dict.fromkeys(step.outputs, _union(reaching)))
        return sources

    def _match_states(self) -> dict[int, int]:
        slots = {(leaf.state, leaf.slot): index for index, leaf in enumerate(self._arguments) if leaf.slot}
        parents = self._parents_of_states(list(slots.values()))
        stored_anew = {step.result for step in self._flow.steps if step.family is Family.MARKERS}
        with_slot = collections.defaultdict(list)
        for (_, slot), index in slots.items():
            with_slot[slot].append(index)
        matches = {}
        for index, leaf in enumerate(self._results):
            if leaf.state in parents:
                matches[index] = slots.get((parents[leaf.state], leaf.slot))
            elif len(with_slot[leaf.slot]) == 1 and self._program.outputs[index] not in stored_anew:
                # An NNX model's variables are one state, and one of them may be replaced outright.
                (matches[index],) = with_slot[leaf.slot]
        return {result: argument for result, argument in matches.items() if argument is not None}

    def _parents_of_states(self, arguments: list[int]) -> dict[int | None, int | None]:
        """For each returned state, the argument state that most of its leaves are computed from.

        A step counter outvotes the floats, as weights may be copied from another state.
        """
        sources = self._sources(arguments, _keeps_identity)
        votes: dict[int | None, collections.Counter[int | None]] = collections.defaultdict(collections.Counter)
        for node, result in zip(self._program.outputs, self._results, strict=True):
            weight = 1 if node.has_type(jnp.inexact) else len(arguments)
            for index in sorted(sources[node]):
                source = self._arguments[index]
                if source.slot == result.slot:
                    votes[result.state][source.state] += weight
        return {state: counts.most_common(1)[0][0] for state, counts in votes.items()}

    def _find_carried(self) -> dict[int, int | None]:
        """Each result is matched to an argument that it adds a change to, or else to any that it is computed from."""
        likely, possible = self._candidates(_adds), self._candidates(_keeps_identity)
        argument_of: dict[int, int] = {}
        taken: set[int] = set()
        for candidates in (likely, possible):
            # A running average is computed from the parameters too, so results with fewer candidates go first.
            for result, arguments in sorted(candidates.items(), key=lambda item: len(item[1])):
                free = [index for index in arguments if index not in taken]
                if free and result not in argument_of:
                    argument_of[result] = free[0]
                    taken.add(free[0])
        return {result: argument_of.get(result) for result, arguments in possible.items() if arguments}

    def _candidates(self, passes: Passes) -> dict[int, list[int]]:
        """For each result outside a state, the arguments that it may update, the likeliest first."""
        sources = self._sources(self._loose_arguments(), passes)
        candidates = {}
        for result, node in enumerate(self._program.outputs):
            if not self._results[result].slot:
                fitting = [index for index in sources[node] if self._fits(index, result)]
                candidates[result] = sorted(fitting, key=self._rank)
        return candidates

    def _loose_arguments(self) -> list[int]:
        """The arguments outside any state. A bare array counts only if there is a state: `x + y` alone is no update."""
        has_state = any(leaf.slot for leaf in self._arguments)
        loose = []
        for index, (node, leaf) in enumerate(zip(self._program.inputs, self._arguments, strict=True)):
            if node.has_type(jnp.floating) and not leaf.slot and (leaf.path or has_state):
                loose.append(index)
        return loose

    def _fits(self, argument: int, result: int) -> bool:
        """Whether the result has the argument's shape, and a path that ends in the argument's."""
        end, path = self._arguments[argument].path, self._results[result].path
        has_its_shape = self._program.inputs[argument].shape == self._program.outputs[result].shape
        return has_its_shape and path[len(path) - len(end) :] == end

    def _rank(self, argument: int) -> tuple[int, bool, int]:
        """The longest path first, and then a plain array before a scaled one."""
        leaf = self._arguments[argument]
        return -len(leaf.path), leaf.stored is not None, argument


def _union(sets: list[set[int]]) -> set[int]:
    """The largest set itself where nothing is added to it: a residual stream comes from every bias before it."""
    largest = max(sets, key=len, default=set())
    others = [each for each in sets if each is not largest and not each <= largest]
    return largest.union(*others) if others else largest


def _keeps_identity(step: Step, operand: Node) -> bool:
    """Whether the result may be a new version of the operand. That of a matmul or a comparison is something else."""
    return step.family not in (Family.BILINEAR, Family.COMPARES, Family.RANKS) or step.has(Trait.REORDERS)


def _adds(step: Step, operand: Node) -> bool:
    return is_linear(step, operand) and operand.shape == step.result.shape
