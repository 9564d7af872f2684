"""What each value is: a gradient, a residual stream, fit for one scale, or still as it was stored."""

from collections.abc import Mapping

import jax.numpy as jnp

from ...core.formats import Format
from ...core.tracing.markers import store_p
from ..program import Node, Step
from ..registry import SUMS, Family, family_of
from .flow import CARRY, PASS, SLICE, Flow, is_entrywise, is_linear, is_move, is_product, keeps_values

_SLICING = (SLICE, "dynamic_slice", "gather", "slice", "split", "unstack")
_RESHAPING = (*_SLICING, "broadcast_in_dim", "reshape", "rev", "squeeze", "tile", "transpose")


def find_gradients(flow: Flow) -> set[Node]:
    """What the backward pass computes. Moving a forward value makes no gradient of it."""
    gradients: set[Node] = set()
    for step in flow.steps:
        moves_a_tensor = is_move(step) and step.name != CARRY and step.inputs[0].size > 1
        if not gradients.isdisjoint(step.inputs) if moves_a_tensor else step.place.is_backward:
            gradients.update(step.outputs)
    return gradients


def find_streams(flow: Flow, gradients: set[Node]) -> set[Node]:
    """Sums where a branch rejoins what went around its matmuls, as in `x + mlp(x)`."""
    depth: dict[Node, int] = {}
    streams: set[Node] = set()
    partial: set[Node] = set()  # in a chain of sums, only the last counts
    for step in flow.steps:
        depths = [depth.get(x, 0) for x in step.inputs if x in gradients or not step.place.is_backward]
        depth.update(dict.fromkeys(step.outputs, max(depths, default=0) + is_product(step)))
        is_sum = step.name in SUMS and step.inputs[0].shape == step.inputs[1].shape
        if is_sum and (len(set(depths)) == 2 or not partial.isdisjoint(step.inputs)):
            goes_on = [reader.name in SUMS for reader in flow.readers[step.outputs[0]]] == [True]
            (partial if goes_on else streams).add(step.outputs[0])
    return streams


def find_costly_operands(flow: Flow, gradients: set[Node]) -> set[Node]:
    """Operands that come from a product through a GELU or the like, which XLA won't compute twice."""
    near = flow.downstream((step.outputs[0] for step in flow.products), is_entrywise)
    seeds = [step.outputs[0] for step in flow.steps if step.name in ("tanh", "erf", "erfc") and step.inputs[0] in near]
    operands = flow.upstream((x for step in flow.products for x in step.inputs), lambda step, _: is_move(step))
    other_uses = [x for step in flow.steps if not (is_product(step) or is_move(step)) for x in step.inputs]
    shared = flow.upstream(other_uses, lambda step, _: is_move(step)) - gradients
    return {node for node in flow.downstream(seeds, is_entrywise) & operands - shared if not is_move(flow.maker[node])}


def find_plain_sums(flow: Flow, ours: set[Node]) -> set[Node]:
    """Sums with a plain array or a constant in them. That may be a mask or an offset, of any size."""
    terms = [x for step in flow.steps if step.name in (*SUMS, "select_n") for x in step.inputs]
    zeros = flow.downstream((x for step in flow.steps for x in step.inputs if x.is_zero), lambda s, _: is_move(s))
    return flow.downstream(set(terms) - ours - zeros, lambda step, x: step.name != CARRY and is_linear(step, x))


def find_scaled(flow: Flow, stored: Mapping[Node, Format]) -> set[Node]:
    """Tensors that fit one scale: stored values, products, and what arithmetic makes of those alone."""
    scaled: set[Node] = set(stored)
    uniform: set[Node] = set()

    def is_uniform(node: Node) -> bool:
        return node.size <= 1 or node in uniform

    for step in flow.steps:
        tensors = [x for x in step.inputs if x.has_type(jnp.inexact) and not is_uniform(x)]
        if is_product(step) or (tensors and scaled.issuperset(tensors) and _stays_in_range(step, tensors)):
            scaled.update(node for node in step.outputs if node.has_type(jnp.float32) and node.size > 1)
        elif step.inputs and not tensors and (is_move(step) or family_of(step) is Family.ARITHMETIC):
            uniform.update(step.outputs if all(map(is_uniform, step.inputs)) else ())
    return scaled


def _stays_in_range(step: Step, tensors: list[Node]) -> bool:
    if step.name in ("div", "integer_pow", "reduce_sum"):
        return step.inputs[1] not in tensors if step.name == "div" else step.params.get("y", 0) > 0
    families = (Family.SELECTS, Family.ARITHMETIC, Family.RANKS, Family.REDUCES, Family.COLLECTIVES, Family.CUSTOM)
    return step.name != CARRY and (is_move(step) or family_of(step) in (Family.MOVES, *families))


def find_stored(flow: Flow, arguments: Mapping[Node, Format]) -> dict[Node, Format]:
    """Values that are an argument or the optimizer's store, unchanged, with the format that they came in."""
    stored = dict(arguments)
    for step in flow.steps:
        if step.name == store_p.name:
            formats = {step.params["format"] or stored.get(step.inputs[1])}
        elif keeps_values(step) and step.name not in _RESHAPING:
            formats = {stored.get(node) for node in (step.inputs if step.name == PASS else step.inputs[:1])}
        else:
            continue
        if len(formats) == 1 and (format := formats.pop()):
            stored[step.outputs[0]] = format.for_rank(len(step.outputs[0].shape))
    return stored
