"""Refuses a parameter that a train state has quantized as a matrix, but that the model uses as a bias or a gain.

A matmul averages the rounding errors of its weights. The error of a bias shifts every token alike. A train state keeps
vectors in float32, but can't tell a stack of them from a matrix.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from ..boundary import Leaf
from ..flow import Carry, Flow, is_entrywise
from ..program import Node, Step
from ..registry import Family, Trait

_ENTRYWISE = (Family.ARITHMETIC, Family.SMOOTH, Family.SENSITIVE, Family.SELECTS, Family.COMPARES)


class _Part(NamedTuple):
    """Some entries of one parameter, or a function of each, such as `1 + gain`. They may have been broadcast."""

    leaf: Leaf
    entries: int


def check_vectors(flow: Flow, arguments: Mapping[Node, Leaf], training: Collection[Node]) -> None:
    """No bias or gain bears 8 bits. One that decides a ranking in `training`, as a router's does, needs all 32."""
    rankings = [step for step in flow.steps if step.family is Family.RANKS and any(x in training for x in step.outputs)]
    ranked = flow.upstream((step.inputs[0] for step in rankings), is_entrywise)
    bits = {leaf: leaf.stored.bits for leaf in arguments.values() if leaf.stored and leaf.layout.is_parameter}
    matrices = {node: leaf for node, leaf in arguments.items() if leaf in bits and len(node.shape) > 1}
    suspects = {node: leaf for node, leaf in matrices.items() if bits[leaf] <= (16 if ranked else 8)}
    for step, leaf in _uses_as_vectors(flow, suspects, arguments) if suspects else ():
        if bits[leaf] <= 8 or step.result in ranked:
            raise ValueError(
                f"The parameter {'/'.join(leaf.path)} is stored in {leaf.stored}, but {step.origin.line()} uses it "
                "as a bias or a gain, whose rounding errors would shift every token. Keep it in float32: create the "
                f'state with st.Policy.of(policy).override({{"{_pattern(leaf)}": "fp32"}}).'
            )


def _uses_as_vectors(
    flow: Flow, suspects: Mapping[Node, Leaf], arguments: Collection[Node]
) -> Iterator[tuple[Step, Leaf]]:
    parts = {node: _Part(leaf, node.size) for node, leaf in suspects.items()}
    uniform: set[Node] = set()  # one number, broadcast
    for step in flow.steps:
        tensors = [node for node in step.inputs if node.size > 1 and node not in uniform]
        if not tensors and step.is_move:
            uniform.update(step.outputs)
        found = [parts[node] for node in tensors if node in parts]
        if not found or step.place.is_backward:
            continue
        if step.has(Trait.SLICES) and not all(_numbers_a_layer(flow, index, arguments) for index in step.inputs[1:]):
            continue
        if _keeps_entries(step, tensors, parts):
            parts.update({node: _Part(found[0].leaf, min(found[0].entries, node.size)) for node in step.outputs})
        else:
            yield from ((step, part.leaf) for part in found if _is_bias_or_gain(step, part.entries))


def _numbers_a_layer(flow: Flow, index: Node, arguments: Collection[Node]) -> bool:
    """A constant or a loop's counter does. A row that data chooses is an embedding, which is an activation."""
    return index.size == 1 and not any(x in arguments or x.has_type(jnp.inexact) for x in flow.ancestors([index]))


def _keeps_entries(step: Step, tensors: list[Node], parts: Collection[Node]) -> bool:
    if step.family in _ENTRYWISE:
        return all(node in parts and node.size == step.result.size for node in tensors)
    return step.is_move and not isinstance(step, Carry)


def _is_bias_or_gain(step: Step, entries: int) -> bool:
    """Whether the step repeats those entries across a larger tensor. A table of positions is an embedding too."""
    is_einsum = step.family is Family.BILINEAR and not step.is_product
    if not (is_einsum or step.has(Trait.ADDS | Trait.MULTIPLIES | Trait.DIVIDES)) or entries >= step.result.size:
        return False
    shape = step.result.shape
    is_table_of_positions = step.has(Trait.ADDS) and len(shape) > 2 and entries * shape[0] == step.result.size
    return not is_table_of_positions


def _pattern(leaf: Leaf) -> str:
    """The end of its path, which matches among the parameters however they were passed."""
    names = "/".join(leaf.path).split("/")
    return "/".join(name for name in names[-2:] if name != "params") or "*"
