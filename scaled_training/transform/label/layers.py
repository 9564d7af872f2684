"""Tells a model's layers from its other matmuls, and finds the last ones, whatever follows them."""

import math

from ..axes import factor_axes
from ..flow import Carry, Flow, Slice
from ..program import Node, Step
from ..registry import Trait
from .weights import Weights


class Layers:
    """A layer is a forward matmul with weights. Attention's matmuls are none, and nor is a sum inside a loss."""

    def __init__(self, flow: Flow, weights: Weights) -> None:
        self._weights = weights
        forward = [step for step in flow.steps if not step.place.is_backward]
        self._activations = flow.downstream((step.result for step in forward if step.is_product), _is_forward)
        given = [node for node in flow.readers if node not in flow.maker and node.shape]
        self._from_floats = flow.downstream(given)
        lookups = [step for step in forward if step.has(Trait.LOOKS_UP) and step.inputs[0] in weights]
        self._after_a_layer = self._activations | flow.downstream((step.result for step in lookups), _is_forward)
        slices = [step.result for step in forward if isinstance(step, Slice)]
        self._stacked = flow.downstream(slices, lambda step, _: not step.is_product)

    def __contains__(self, product: Step) -> bool:
        has_rows = any(axes.free for axes in factor_axes(product))
        return has_rows and not product.place.is_backward and bool(self._weights_of(product))

    def combines_rows(self, product: Step) -> bool:
        """Whether it may sum over examples or tokens, as a matmul without weights may."""
        return not self._weights_of(product)

    def has_certain_weight(self, product: Step) -> bool:
        """Whether one factor alone is known to hold no examples. No name tells that: a batch may have any keys.

        Nor does a gradient, in a first layer: it may be the input's.
        """
        weights, is_first = self._weights, self._after_a_layer.isdisjoint(product.factors)
        return sum(weights.is_stored(x) or (weights.is_trained(x) and not is_first) for x in product.factors) == 1

    def weight_sides(self, product: Step) -> tuple[int, int]:
        """The inputs and outputs of its likeliest weight, or of one expert in that."""
        candidates = self._weights_of(product) or product.factors
        named = self._weights.factor_of(product)
        weight = named if named in candidates else candidates[-1]
        axes = factor_axes(product)[weight is product.factors[1]]
        inputs, outputs = (math.prod(weight.shape[axis] for axis in group) for group in (axes.contracted, axes.free))
        return inputs, outputs

    def last_in(self, flow: Flow) -> set[Node]:
        """The results of the matmuls that have a layer before them, and none after them in this part of the program.

        A loop that feeds a model its own output, as a sampler does, runs the same last layer again. A scan over stacked
        weights runs other layers, so none of those is last.
        """
        # A recomputation stops where the backward pass has all it needs. It takes its formats from the original.
        forward = [step for step in flow.products if not (step.place.is_backward or step.place.is_recomputed)]
        inputs = [node for step in forward if step in self for node in step.factors]
        hidden = flow.upstream(inputs, _is_same_iteration)
        last = set()
        for step in forward:
            is_lone = self._after_a_layer.isdisjoint(step.factors)
            is_stacked = not self._stacked.isdisjoint(self._weights_of(step))
            if not (is_lone or is_stacked or step.result in hidden):
                last.add(step.result)
        return last

    def _weights_of(self, product: Step) -> list[Node]:
        """Its factors that come from no earlier layer, or are versions of an argument, as a merged LoRA's are."""
        if self._picks_rows(product):
            return []
        factors = [node for node in product.factors if node in self._weights or node not in self._activations]
        return [node for node in factors if node not in self._after_a_layer] or factors

    def _picks_rows(self, product: Step) -> bool:
        """Whether it sums the rows of an activation by a mask, such as one-hot rows, that is made of no float array."""
        for mask, other, axes in zip(product.factors[::-1], product.factors, factor_axes(product), strict=True):
            is_mask = mask not in self._from_floats and mask not in self._activations
            is_table = other in self._weights and other not in self._after_a_layer
            if is_mask and not is_table and len(other.shape) - 1 not in axes.contracted:
                return not product.has(Trait.CONVOLVES)
        return False


def _is_forward(step: Step, operand: Node) -> bool:
    return not step.place.is_backward


def _is_same_iteration(step: Step, operand: Node) -> bool:
    is_fed_back = isinstance(step, Carry) and operand is step.fed_back
    return not (is_fed_back or step.place.is_backward)
