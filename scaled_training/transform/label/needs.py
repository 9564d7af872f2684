"""Finds the matmuls that need more bits than their policy's operands have. plan/formats.py says what each of them gets.

To give another kind of matmul more bits, add a `Need`, the set of matmuls that have it, and its remedy there.
"""

import enum
from collections.abc import Iterable

import jax.numpy as jnp
from jax import lax

from ..axes import has_a_vector
from ..flow import Flow, is_linear, is_numerator, through_moves
from ..program import Node, Step
from ..registry import Family, Trait
from .layers import Layers


class Need(enum.Enum):
    """Why a matmul needs more bits."""

    OPTIMIZER = enum.auto()  # it comes after the gradient, as Muon's do
    REQUEST = enum.auto()  # the user's `precision=` asks for float32
    INTEGER = enum.auto()  # it counts, or what comes of it is cast to an integer
    ANGLE = enum.auto()  # it feeds a sine, where many turns leave few bits for the last one
    RANKING = enum.auto()  # it feeds `top_k`, `argmax` or `sort`, as a router does
    SOFTMAX = enum.auto()  # it feeds a softmax, which turns an error in a logit into a ratio
    PROBABILITIES = enum.auto()  # it averages with a softmax's result
    LAST_LAYER = enum.auto()  # no later layer averages its errors out
    COMBINES_ROWS = enum.auto()  # it may sum over tokens, and in 8 bits they would then share a scale


class Needs:
    """`amplified` holds the values that lie between a matmul and a sine, a ranking or a softmax."""

    def __init__(self, flow: Flow, gradients: set[Node], layers: Layers) -> None:
        self._flow, self._gradients = flow, gradients
        self._forward = [step for step in flow.steps if not step.place.is_backward]
        self._products = [step for step in self._forward if step.is_product]
        exponentials = self._softmax_exponentials()
        angles = self._angles()
        ranked = self._back_to_products(self._ranked_operands())
        logits = self._back_to_products(step.inputs[0] for step in exponentials + self._having(Trait.NORMALIZES))
        self.amplified = angles | ranked | logits

        last_layers = layers.last_in(flow)
        is_evaluation = not any(step.place.is_backward for step in flow.steps)
        # Training's head has no ranking after it, so an evaluation's `argmax` asks nothing of its own.
        predictions = last_layers & ranked if is_evaluation else set()
        self._results_with = {
            Need.REQUEST: {step.result for step in flow.products if _asks_for_float32(step.params["precision"])},
            Need.INTEGER: self._cast_to_integers() | self._counts(),
            Need.ANGLE: angles,
            Need.RANKING: ranked - predictions,
            Need.SOFTMAX: logits | self._recomputed_logits(),
            Need.PROBABILITIES: self._averages(exponentials),
            Need.LAST_LAYER: last_layers,
            Need.COMBINES_ROWS: {step.result for step in self._products if layers.combines_rows(step)},
        }

    def of(self, product: Step) -> frozenset[Need]:
        return frozenset(need for need, results in self._results_with.items() if product.result in results)

    def _having(self, trait: Trait) -> list[Step]:
        return [step for step in self._forward if step.has(trait)]

    def _back_to_products(self, nodes: Iterable[Node]) -> set[Node]:
        """Everything forward that these are computed from, as far back as the last matmuls."""
        return self._flow.upstream(nodes, lambda step, x: not step.is_product and x not in self._gradients)

    def _softmax_exponentials(self) -> list[Step]:
        """An exponential that is summed. That of a SiLU or a softplus is not."""
        summed = self._flow.upstream((step.inputs[0] for step in self._having(Trait.TOTALS)), _weighs)
        return [step for step in self._having(Trait.EXPONENTIAL) if step.result in summed]

    def _recomputed_logits(self) -> set[Node]:
        """A backward pass is linear in the gradient, so an exponential there belongs to a custom rule's softmax."""
        exponentials = [step for step in self._flow.steps if step.place.is_backward and step.has(Trait.EXPONENTIAL)]
        sources = self._flow.upstream((step.inputs[0] for step in exponentials), lambda step, _: not step.is_product)
        return sources & self._gradients

    def _averages(self, exponentials: list[Step]) -> set[Node]:
        probabilities = self._flow.downstream((step.result for step in exponentials), _weighs)
        return {step.result for step in self._products if not probabilities.isdisjoint(step.inputs)}

    def _ranked_operands(self) -> list[Node]:
        """What `sort` only carries along is not ranked."""
        rankings = [step for step in self._forward if step.family is Family.RANKS]
        return [node for step in rankings for node in step.inputs[: step.params.get("num_keys", 1)]]

    def _angles(self) -> set[Node]:
        """An angle may be many turns large, so a linear map of a matmul, as in `(x @ a) @ b`, is an angle too."""
        waves = [step for step in self._having(Trait.EXPONENTIAL) if step.result.has_type(jnp.complexfloating)]
        angles = self._back_to_products(step.inputs[0] for step in waves + self._having(Trait.PERIODIC))
        products = [step.result for step in self._flow.products if step.result in angles]
        mapped = self._flow.upstream(products, lambda step, x: step.is_product or is_linear(step, x))
        return angles | (mapped - self._gradients)

    def _cast_to_integers(self) -> set[Node]:
        """Any error behind such a cast can change the integer, so this goes back through matmuls too."""
        cast = [step.inputs[0] for step in self._having(Trait.CASTS) if step.result.has_type(jnp.integer)]
        return self._flow.upstream(set(cast) - self._gradients, lambda _, x: x not in self._gradients)

    def _counts(self) -> set[Node]:
        """Sums of whole numbers, such as one-hot rows, that are written as a matmul with a vector."""
        converted = [step.result for step in self._having(Trait.CASTS) if not step.inputs[0].has_type(jnp.inexact)]
        whole = self._flow.downstream(converted, through_moves)
        sums = [step for step in self._products if has_a_vector(step)]
        return {step.result for step in sums if not whole.isdisjoint(step.factors)}


def _weighs(step: Step, operand: Node) -> bool:
    """What stands between a softmax's exponential and its sum or its matmul: masks, dropout, normalizing."""
    return step.is_move or is_numerator(step, operand) or step.has(Trait.MULTIPLIES | Trait.CHOOSES | Trait.JOINS)


def _asks_for_float32(precision: object) -> bool:
    if isinstance(precision, lax.DotAlgorithmPreset):
        has_several_passes = "_X" in precision.name
        return has_several_passes or precision.name.startswith(("F32", "F64", "TF32"))
    if isinstance(precision, lax.DotAlgorithm):
        return jnp.dtype(precision.lhs_precision_type).itemsize * precision.lhs_component_count >= 4
    return isinstance(precision, tuple) and any(each != lax.Precision.DEFAULT for each in precision)
