"""What each value feeds, and so how much rounding it can bear."""

import enum
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from ..program import Node, Step
from ..registry import Family, family_of
from .flow import CARRY, Flow, is_linear, is_move, is_product

_PERIODIC = ("sin", "cos", "tan", "sinpi", "cospi", "tanpi")
_EXPONENTIALS, _RUNNING = ("exp", "exp2"), "cumlogsumexp"


class Need(enum.IntEnum):
    """Why a product can't be 8 bits wide, from the mildest reason up."""

    NOTHING = 0
    PROBABILITIES = 1  # it averages with a softmax's result
    SOFTMAX = 2
    RANKING = 3
    ANGLE = 4
    REQUEST = 5


class Needs:
    def __init__(self, flow: Flow, fed_back: Sequence[Node], gradients: Collection[Node]) -> None:
        self._flow, self._gradients = flow, gradients
        forward = [step for step in flow.steps if not step.place.is_backward]
        summed = flow.upstream((step.inputs[0] for step in forward if step.name in ("reduce_sum", "cumsum")), _weighs)
        softmaxes = [step for step in forward if step.name in _EXPONENTIALS and step.outputs[0] in summed]
        self._probabilities = flow.downstream((step.outputs[0] for step in softmaxes), _weighs)
        waves = [s for s in forward if s.name == "exp" and s.inputs[0].has_type(jnp.complexfloating)]
        ranks = [step for step in forward if family_of(step) is Family.RANKS]
        self._feeds = {
            Need.ANGLE: self._angles([s.inputs[0] for s in waves + [s for s in forward if s.name in _PERIODIC]]),
            Need.RANKING: self._behind([x for step in ranks for x in step.inputs[: step.params.get("num_keys", 1)]]),
            Need.SOFTMAX: self._behind([s.inputs[0] for s in softmaxes + [s for s in forward if s.name == _RUNNING]]),
        }
        # Values whose small entries, or small differences, decide a result.
        sensitive = [x for step in flow.steps for x in self._sensitive_operands(step)]
        self.fragile = flow.upstream(sensitive, self._keeps_entries).union(*self._feeds.values())
        # In a loop's carry, or a result that is fed back, small changes have to add up too.
        carries = [step.inputs[1] for step in flow.steps if step.name == CARRY]
        self.exact = self.fragile | flow.upstream([*fed_back, *carries], self._keeps_entries)

    def of(self, product: Step) -> Need:
        if _asks_for_float32(product.params["precision"]):
            return Need.REQUEST
        averages = not self._probabilities.isdisjoint(product.inputs) and not product.place.is_backward
        fed = (need for need, nodes in self._feeds.items() if product.outputs[0] in nodes)
        return next(fed, Need.PROBABILITIES if averages else Need.NOTHING)

    def _behind(self, nodes: list[Node]) -> set[Node]:
        """Everything forward that these are computed from, as far back as the last matmuls."""
        return self._flow.upstream(nodes, lambda step, x: not is_product(step) and x not in self._gradients)

    def _angles(self, seeds: list[Node]) -> set[Node]:
        """An angle may be many turns large, so a linear map of a product, as in `(x @ a) @ b`, is an angle too."""
        angles = self._behind(seeds)
        products = [step.outputs[0] for step in self._flow.products if step.outputs[0] in angles]
        linear = self._flow.upstream(products, lambda step, x: is_product(step) or is_linear(step, x))
        return angles | linear.difference(self._gradients)

    def _keeps_entries(self, step: Step, operand: Node) -> bool:
        """A sum or a matmul averages rounding errors out. What an optimizer does with a gradient is its own affair."""
        absorbs = is_product(step) or (family_of(step) is Family.REDUCES and operand is step.inputs[-1])
        return not absorbs and (step.place.is_backward or operand not in self._gradients)

    def _sensitive_operands(self, step: Step) -> Iterator[Node]:
        family, operands = family_of(step), step.inputs
        if step.name == "div":
            operands = operands[1:]
        elif step.name == "convert_element_type":
            operands = [] if step.outputs[0].has_type(jnp.inexact) else operands
        elif family is Family.COMPARES:
            operands = operands if len(operands) == 2 and not any(x.is_literal for x in operands) else []
        elif family not in (Family.SENSITIVE, Family.WIDE, None) or is_move(step):
            is_root = step.name in ("sqrt", "cbrt") or (step.name == "integer_pow" and step.params["y"] < 0)
            operands = operands if is_root else []
        return (x for x in operands if step.place.is_backward or x not in self._gradients)


def _weighs(step: Step, operand: Node) -> bool:
    """What stands between a softmax's exponential and its sum or its matmul: masks, dropout, normalizing."""
    is_numerator = step.name == "div" and operand is step.inputs[0]
    return is_move(step) or is_numerator or step.name in ("mul", "select_n", "concatenate")


def _asks_for_float32(precision: object) -> bool:
    if isinstance(precision, lax.DotAlgorithmPreset):
        return precision.name.startswith(("F32", "F64", "TF32")) or "_X" in precision.name
    if isinstance(precision, lax.DotAlgorithm):
        return jnp.dtype(precision.lhs_precision_type).itemsize * precision.lhs_component_count >= 4
    return isinstance(precision, tuple) and any(each != lax.Precision.DEFAULT for each in precision)
