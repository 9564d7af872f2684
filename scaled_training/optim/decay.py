"""Tells a decaying average from a sum, by the factor that one update multiplies the old value by."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..transform.flow import Carry, Flow, Link
from ..transform.program import Node, Step
from ..transform.registry import Trait

# The nodes whose entries are all one known number.
Numbers = dict[Node, float]

_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": lambda a, b: a / b if b else math.nan,
}


def scalar_constants(constants: Mapping[Node, Any]) -> Numbers:
    known = {node: x for node, x in constants.items() if not isinstance(x, jax.core.Tracer)}
    return {node: float(x) for node, x in known.items() if not node.shape and node.has_type(jnp.floating)}


def evaluate(flow: Flow, given: Numbers) -> Numbers:
    """The given numbers, and those that follow from them."""
    numbers = dict(given)
    for step in flow.steps:
        operands = [numbers.get(node) for node in _sources(step)]
        if None in operands or isinstance(step, Carry):
            continue
        if step.name in _ARITHMETIC:
            numbers[step.result] = _ARITHMETIC[step.name](*operands)
        elif _passes_on(step) and len(set(operands)) == 1 and step.result.has_type(jnp.floating):
            numbers.update(dict.fromkeys(step.outputs, float(np.asarray(operands[0], step.result.dtype))))
    return numbers


def with_interpolation_weights(flow: Flow, numbers: Numbers) -> Numbers:
    """`w * old + (1 - w) * new` is an average whatever a schedule makes of w, so one half stands in for such a w."""
    complements = [step for step in flow.steps if step.name == "sub" and numbers.get(step.inputs[0]) == 1]
    weights = [step.inputs[1] for step in complements if step.inputs[1] not in numbers]
    return evaluate(flow, numbers | dict.fromkeys(weights, 0.5))


def decays(steps: Iterable[Step], old: Node, new: Node, numbers: Numbers) -> bool:
    """Whether these steps, which lead from `old` to `new`, are known to be linear and to shrink it."""
    factors, unchanged = {old: 1.0}, {old}
    for step in steps:
        if isinstance(step, Carry):
            return False
        if _passes_on(step):  # A step that leaves the value as it was, as when gradients accumulate, rounds nothing.
            changed = [factors[node] for node in _sources(step) if node in factors and node not in unchanged]
            unchanged.update(() if changed else step.outputs)
            factor = max(changed, key=abs, default=1.0)
        else:
            factor = _factor(step, factors, numbers)
        if math.isnan(factor):
            return False
        factors.update(dict.fromkeys(step.outputs, factor))
    return new in unchanged or abs(factors.get(new, 0)) < 1


def _factor(step: Step, factors: Numbers, numbers: Numbers) -> float:
    """What multiplies the old value in the step's result, or NaN if that isn't known."""
    if step.has(Trait.ADDS | Trait.NEGATES):
        return _ARITHMETIC[step.name](*(factors.get(node, 0) for node in step.inputs))
    depends = [node in factors for node in step.inputs]
    is_linear = (step.has(Trait.MULTIPLIES) and not all(depends)) or (step.has(Trait.DIVIDES) and not depends[1])
    if not is_linear:
        return math.nan
    return _ARITHMETIC[step.name](*(factors.get(node, numbers.get(node, math.nan)) for node in step.inputs))


def _passes_on(step: Step) -> bool:
    return isinstance(step, Link) or step.is_move or step.has(Trait.CHOOSES)


def _sources(step: Step) -> list[Node]:
    """The operands that the result's values come from, without conditions and indices."""
    if isinstance(step, Link):
        return step.inputs
    if step.has(Trait.CHOOSES):
        return step.inputs[1:]
    return step.inputs[:1] if step.is_move else step.inputs
