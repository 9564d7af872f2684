"""The format that each result leaves in."""

import dataclasses
import enum

import jax.numpy as jnp

from ...core.formats import Format
from ...core.layout import PLAIN, Layout
from ..label import Labels
from ..program import Node

Rounding = enum.Enum("Rounding", "NONE STORED NEAREST STOCHASTIC")  # STORED: it is held in that format already


@dataclasses.dataclass(frozen=True)
class Export:
    rounding: Rounding = Rounding.NONE
    format: Format | None = None
    like: Layout = PLAIN  # of the argument that it is a version of


def plan_result(labels: Labels, index: int, node: Node, scaled_results: bool) -> Export:
    """State comes back held as it was given. Other results are plain, or with `scaled_results`, activations."""
    versions, stored, activations = labels.versions, labels.stored.get(node), labels.policy.activations
    if labels.results[index].slot or index in versions.carried:
        argument = versions.of_states.get(index, versions.carried.get(index))
        if argument is None:
            return Export(Rounding.STORED, stored) if stored and labels.results[index].slot else Export()
        leaf = labels.arguments[argument]
        if leaf.stored is None or not node.has_type(jnp.floating):
            return Export()
        if stored == leaf.stored:
            return Export(Rounding.STORED, stored, leaf.layout)
        # What may as well be an activation is not squeezed into the 8 bits that an argument had.
        keeps_format = leaf.slot or leaf.stored.bits > 8 or (leaf.path and versions.only_updates(argument, index))
        return Export(Rounding.STOCHASTIC, leaf.stored if keeps_format else activations, leaf.layout)
    if scaled_results and stored:
        return Export(Rounding.STORED, stored)
    if scaled_results and node in labels.derived and node.shape and node.has_type(jnp.float32):
        return Export(Rounding.NEAREST, activations)
    return Export()
