"""The plan while it is made: how each node is held, and the steps that change that."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from ...core.formats import Format
from ..program import Node, Step

MEASURE = "(measure)"  # x -> the scale that fits it into the step's `choice`
ROUND = "(round)"  # x, and its scale if the format has one -> x in that format
KEEP = "(keep)"  # the same values, behind a barrier: what is computed from them can't be shared with the forward pass


@dataclasses.dataclass(frozen=True)
class Held:
    """How a float32 node is really held."""

    format: Format
    scale_axes: int = 0
    is_measured: bool = True  # a float16 convolution's result has room to spare, and is no operand yet

    @property
    def can_move(self) -> bool:
        """Whether primitives can take the data as it is."""
        return self.format.signed and not self.format.block_size and not self.scale_axes

    def sliced(self) -> Held | None:
        return None if self.format.block_size else Held(self.format, max(self.scale_axes - 1, 0), self.is_measured)

    def stacked(self) -> Held:
        return Held(self.format, self.scale_axes + 1, self.is_measured)


@dataclasses.dataclass
class Draft:
    held: dict[Node, Held]  # the nodes that are not held in their traced type
    copies: dict[Node, Format] = dataclasses.field(default_factory=dict)  # the format that a node may be kept in
    anchors: set[Node] = dataclasses.field(default_factory=set)  # never recomputed
    loops: list[tuple[Step, Step]] = dataclasses.field(default_factory=list)  # each forward scan, with its backward one

    def like(self, node: Node, held: Held | None = None, aval: object = None) -> Node:
        new = Node(aval or node.aval)
        if held := held or self.held.get(node):
            self.held[new] = held
        return new

    def rounding(self, node: Node, format: Format, served: Step, role: str, result: Node | None = None) -> list[Step]:
        """Steps whose last one gives the node in a per-tensor format. Only a measured scale rounds."""
        step = served.replace(name=ROUND, params={"role": role}, programs=[], permutation=None, choice=format)
        scales = [] if format.ceiling is None else [Node(jax.core.ShapedArray((), jnp.float32))]
        result = result or Node(node.aval.update(dtype=jnp.dtype(jnp.float32)))
        self.held[result] = Held(format)
        measures = [step.replace(name=MEASURE, inputs=[node], outputs=[scale]) for scale in scales]
        return [*measures, step.replace(inputs=[node, *scales], outputs=[result])]

    def bytes(self, node: Node, copied: bool = False) -> int:
        format = (copied and self.copies.get(node)) or (node in self.held and self.held[node].format)
        itemsize = format.dtype.itemsize if format else getattr(getattr(node.aval, "dtype", None), "itemsize", 0)
        return node.size * itemsize
