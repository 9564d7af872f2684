"""Refuses a parameter that a train state has quantized as a matrix, but that the model uses as a bias or a gain.

A matmul averages the rounding errors of its weights. The error of a bias shifts every token alike. A train state keeps
vectors in float32, but can't tell a stack of them from a matrix.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..boundary import Leaf
from ..flow import Carry, Flow, is_entrywise
from ..program import Node, Step
from ..registry import Family, Trait

_ENTRYWISE = (Family.ARITHMETIC, Family.SMOOTH, Family.SENSITIVE, Family.SELECTS)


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
    for step, leaf in _uses_as_vectors(flow, suspects) if suspects else ():
        if bits[leaf] <= 8 or step.result in ranked:
            raise ValueError(
                f"The parameter {'/'.join(leaf.path)} is stored in {leaf.stored}, but {step.origin.line()} uses it "
                "as a bias or a gain, whose rounding errors would shift every token. Keep it in float32: create the "
                f'state with st.Policy.of(policy).override({{"{_pattern(leaf)}": "fp32"}}).'
            )


def _uses_as_vectors(flow: Flow, arguments: Mapping[Node, Leaf]) -> Iterator[tuple[Step, Leaf]]:
    parts = {node: _Part(leaf, node.size) for node, leaf in arguments.items()}
    uniform: set[Node] = set()  # one number, broadcast
    for step in flow.steps:
        tensors = [node for node in step.inputs if node.size > 1 and node not in uniform]
        if not tensors and step.is_move:
            uniform.update(step.outputs)
        found = [parts[node] for node in tensors if node in parts]
        if not found or step.place.is_backward:
            continue
        if _keeps_entries(step, tensors):
            parts.update({node: _Part(found[0].leaf, min(found[0].entries, node.size)) for node in step.outputs})
        else:
            yield from ((step, part.leaf) for part in found if _is_bias_or_gain(step, part.entries))


def _keeps_entries(step: Step, tensors: list[Node]) -> bool:
    """A row that data chooses is an embedding, which is an activation. One that a constant chooses is a layer's."""
    if step.has(Trait.SLICES):
        return all(index.is_literal for index in step.inputs[1:])
    is_one_to_one = step.family in _ENTRYWISE and len(set(tensors)) == 1 and step.result.size == tensors[0].size
    return is_one_to_one or (step.is_move and not isinstance(step, Carry))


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
