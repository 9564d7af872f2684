"""Matches each backward matmul to the forward one that it differentiates, which we call its twin.

The gradient of `x @ w` multiplies x or w again, so the candidates are the forward matmuls that share an operand with
it. Under `st.grad`, a tag then leaves one. Around a user's own `jax.grad` there are no tags, and facts about JAX's
backward pass strike out the others. If several are left, the twin is uncertain.
"""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from ..boundary import Leaf
from ..flow import Flow, is_entrywise
from ..program import Node, Step
from .numbering import Numbering
from .weights import Weights, common_start


class Twin(NamedTuple):
    """A forward matmul, and the operand of it whose gradient a backward matmul gives."""

    step: Step
    operand: Node


class Twins:
    def __init__(self, flow: Flow, number: Numbering, weights: Weights, results: Mapping[Node, Leaf]) -> None:
        self._flow, self._number, self._weights, self._results = flow, number, weights, results
        self._copies: dict[Hashable, list[Step]] = collections.defaultdict(list)
        self._readers: dict[Hashable, list[Twin]] = collections.defaultdict(list)
        backward = []
        for step in flow.products:
            if step.place.is_backward:
                backward.append(step)
                continue
            self._copies[self._identity(step)].append(step)
            if step.place.is_differentiated:
                lhs, rhs = step.factors
                self._readers[self._number(lhs)].append(Twin(step, rhs))
                self._readers[self._number(rhs)].append(Twin(step, lhs))
        self._twins = {step: self._candidates(step) for step in backward}
        self._settle_by_order()
        self._adopt_second_derivatives()

    def of(self, product: Step) -> list[Twin]:
        """None for a forward matmul. A recomputed twin stands beside the original."""
        return self._twins.get(product, [])

    def differentiated(self) -> list[Node]:
        """The forward operands whose gradients the program computes."""
        return [twin.operand for twins in self._twins.values() for twin in twins]

    def is_certain(self, product: Step) -> bool:
        return len(self._distinct(self.of(product))) <= 1

    def copies(self, product: Step) -> list[Step]:
        """A forward matmul and its recomputations."""
        return self._copies.get(self._identity(product), [product])

    def _identity(self, product: Step) -> Hashable:
        return self._number(product.result), product.place.tags

    def _distinct(self, twins: list[Twin]) -> tuple[Hashable, ...]:
        return tuple(dict.fromkeys(self._identity(twin.step) for twin in twins))

    def _sharing_an_operand(self, product: Step) -> list[Twin]:
        return [twin for node in product.factors for twin in self._readers[self._number(node)]]

    def _candidates(self, product: Step) -> list[Twin]:
        tests: list[Callable[[Step, Twin], int]] = [
            _has_its_tags,
            _has_its_size,
            _has_its_layer,
            _has_its_source,
            self._is_also_a_siblings,
            self._agreement_with_results,
        ]
        twins = self._sharing_an_operand(product)
        for test in tests:
            if len(self._distinct(twins)) <= 1:
                break
            scores = [test(product, twin) for twin in twins]
            twins = [twin for twin, score in zip(twins, scores, strict=True) if score == max(scores)]
        return twins

    def _is_also_a_siblings(self, product: Step, twin: Twin) -> bool:
        """The two backward matmuls of one twin read the same gradient."""
        readers = [step for node in product.factors for step in self._flow.readers[node]]
        siblings = [step for step in readers if step is not product and step.is_product and step.place.is_backward]
        return any(twin.step is other.step for step in siblings for other in self._sharing_an_operand(step))

    def _agreement_with_results(self, product: Step, twin: Twin) -> int:
        """A gradient is returned, or applied, under its weight's path. How many last keys the two paths share."""
        weights = [leaf.path[::-1] for leaf in self._weights.leaves(twin.operand)]
        reached = self._flow.downstream(product.outputs if weights else (), is_entrywise)
        results = [self._results[node].path[::-1] for node in reached if node in self._results]
        return max((len(common_start([weight, result])) for weight in weights for result in results), default=0)

    def _settle_by_order(self) -> None:
        """A backward pass runs in reverse. That pairs matmuls with their candidates, if there are as many of each."""
        rivals = collections.defaultdict(list)
        for product, twins in self._twins.items():
            if not self.is_certain(product):
                rivals[self._distinct(twins)].append(product)
        position = {step: index for index, step in enumerate(self._flow.products)}
        for identities, products in rivals.items():
            last_forward = max(position[twin.step] for twin in self._twins[products[0]])
            is_one_backward_pass = last_forward < position[products[0]]
            if len(products) != len(identities) or not is_one_backward_pass:
                continue
            for product, identity in zip(products, reversed(identities), strict=True):
                self._twins[product] = [twin for twin in self.of(product) if self._identity(twin.step) == identity]

    def _adopt_second_derivatives(self) -> None:
        """The gradient of a backward matmul shares an operand with that matmul, and belongs to the same layer."""
        for product in [step for step, twins in self._twins.items() if not twins]:
            operands = set(map(self._number, product.factors))
            relatives = [step for step in self._twins if not operands.isdisjoint(map(self._number, step.factors))]
            self._twins[product] = [Twin(twin.step, product.result) for step in relatives for twin in self.of(step)]


def _has_its_tags(product: Step, twin: Twin) -> bool:
    return twin.step.place.tags == product.place.tags


def _has_its_size(product: Step, twin: Twin) -> bool:
    return twin.operand.size == product.result.size


def _has_its_layer(product: Step, twin: Twin) -> bool:
    return twin.step.place.layer == product.place.layer


def _has_its_source(product: Step, twin: Twin) -> bool:
    return twin.step.origin.frames(8) == product.origin.frames(8)
