"""The format that each result leaves in."""

import dataclasses
import enum

import jax.numpy as jnp

from ...core.formats import FLOAT32, Format
from ..label import Labels


class Rounding(enum.Enum):
    NONE = enum.auto()  # it is a plain array
    STORED = enum.auto()  # it has that format already
    NEAREST = enum.auto()
    STOCHASTIC = enum.auto()


@dataclasses.dataclass(frozen=True)
class Export:
    """`argument` is the number of the one that the result is a version of, if any."""

    rounding: Rounding = Rounding.NONE
    format: Format | None = None
    argument: int | None = None


_PLAIN = Export()


def plan_results(labels: Labels, plain_results: bool) -> list[Export]:
    """A state keeps its formats. With `plain_results`, or with no scaled argument, all else is plain."""
    may_scale = not plain_results and any(leaf.stored for leaf in labels.arguments)
    has_state = any(leaf.slot for leaf in labels.arguments)
    has_train_state = any(leaf.slot and leaf.stored and not leaf.is_optimizer_state for leaf in labels.arguments)
    exports = []
    for index, leaf in enumerate(labels.results):
        if leaf.slot:
            exports.append(_of_state(labels, index))
        elif not may_scale:
            exports.append(_PLAIN)
        elif index in labels.versions.carried and not has_train_state:
            exports.append(_as_version(labels, index, labels.versions.carried[index]))
        elif has_state:
            exports.append(_as_stored(labels, index))
        else:
            exports.append(_as_activation(labels, index))
    return exports


def _of_state(labels: Labels, index: int) -> Export:
    argument = labels.versions.of_states.get(index)
    return _as_stored(labels, index) if argument is None else _as_version(labels, index, argument)


def _as_stored(labels: Labels, index: int) -> Export:
    """Plain, unless it is an argument that passes through, or the function itself has stored it."""
    stored = labels.stored.get(labels.program.outputs[index])
    return _PLAIN if stored is None else Export(Rounding.STORED, stored)


def _as_version(labels: Labels, index: int, argument: int | None) -> Export:
    if argument is None:
        return _PLAIN
    node, leaf = labels.program.outputs[index], labels.arguments[argument]
    if leaf.stored is None or not node.has_type(jnp.floating):
        return _PLAIN
    if labels.stored.get(node) == leaf.stored:
        return Export(Rounding.STORED, leaf.stored, argument)
    # A result that may be an activation is not quantized to 8 bits only because an argument was.
    keeps_format = leaf.slot or leaf.stored.bits > 8 or (leaf.path and labels.versions.only_updates(argument, index))
    return Export(Rounding.STOCHASTIC, leaf.stored if keeps_format else labels.policy.activations, argument)


def _as_activation(labels: Labels, index: int) -> Export:
    node = labels.program.outputs[index]
    if node not in labels.stored and node in labels.derived and node.shape and node.has_type(jnp.float32):
        # 8-bit operands have a scale for each example. One scale for a float16 result would let examples interact.
        return Export(Rounding.NEAREST, FLOAT32 if labels.policy.operands.bits <= 8 else labels.policy.activations)
    return _as_stored(labels, index)
