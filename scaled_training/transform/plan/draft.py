"""The plan while it is made: how each node is held, and the steps that change that."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from ...core.formats import Format
from ..program import Node, Scan, Step
from .steps import Bound, Formula, Measure, Purpose, Quantize


@dataclasses.dataclass(frozen=True)
class Held:
    """How a float32 node is really held.

    Attributes:
      scale_axes: how many leading axes its scale is stacked along.
      is_measured: whether its scale fits it. A float16 convolution's result has room to spare, and is no operand yet.
      is_given: whether it came as an argument. Its data may then be far below its format's ceiling.
      row_axes: the axes that one scale spans, if it has a scale for each row. A matmul's result has none to tell.
    """

    format: Format
    scale_axes: int = 0
    is_measured: bool = True
    row_axes: tuple[int, ...] | None = None
    is_given: bool = False

    @property
    def can_move(self) -> bool:
        """Whether primitives can take the data as it is."""
        has_one_scale = not self.format.block_size and not self.scale_axes and self.row_axes is None
        return self.format.signed and has_one_scale

    def sliced(self) -> Held:
        return dataclasses.replace(self, scale_axes=max(self.scale_axes - 1, 0))

    def stacked(self) -> Held:
        return dataclasses.replace(self, scale_axes=self.scale_axes + 1)


@dataclasses.dataclass
class Draft:
    """
    Attributes:
      held: the nodes that are not held in their traced type.
      copies: the format with fewer bits that a node may be saved in.
      streams: residual streams, which are written to device memory in any case, and never recomputed.
      kept_operands: operands that are not worth a kernel that recomputes them, and whether each is a weight.
      loops: each forward scan, with its backward one.
    """

    held: dict[Node, Held] = dataclasses.field(default_factory=dict)
    copies: dict[Node, Format] = dataclasses.field(default_factory=dict)
    streams: set[Node] = dataclasses.field(default_factory=set)
    kept_operands: dict[Node, bool] = dataclasses.field(default_factory=dict)
    loops: list[tuple[Scan, Scan]] = dataclasses.field(default_factory=list)

    def like(self, node: Node) -> Node:
        """A new node that is held as this one is."""
        new = Node(node.aval)
        if node in self.held:
            self.held[new] = self.held[node]
        return new

    def stack_of(self, node: Node, length: int) -> Node:
        stack = Node(jax.core.ShapedArray((length, *node.shape), node.dtype))
        if node in self.held:
            self.held[stack] = self.held[node].stacked()
        return stack

    def rounding(
        self,
        node: Node,
        held: Held,
        served: Step,
        purpose: Purpose,
        result: Node | None = None,
        bound: Formula | None = None,
    ) -> list[Step]:
        """Steps whose last one gives the node as `held`, which has no blocks. Without a bound, it is measured."""
        format, steps = held.format, list[Step]()
        if format.ceiling is not None:
            scale = Node(jax.core.ShapedArray(_scale_shape(node, held.row_axes), jnp.float32))
            if bound is None:
                steps.append(serving(served, Measure, [node], [scale], format=format, row_axes=held.row_axes))
            else:
                steps.append(serving(served, Bound, list(bound.nodes), [scale], format=format, formula=bound))
        result = result or Node(node.aval.update(dtype=jnp.dtype(jnp.float32)))
        self.held[result] = held
        inputs = [node, *(step.result for step in steps)]
        return [
            *steps,
            serving(served, Quantize, inputs, [result], format=format, purpose=purpose, is_bounded=bool(bound)),
        ]

    def bytes(self, node: Node) -> int:
        dtype = self.held[node].format.dtype if node in self.held else node.dtype
        return node.size * getattr(dtype, "itemsize", 0)


def _scale_shape(node: Node, row_axes: tuple[int, ...] | None) -> tuple[int, ...]:
    if row_axes is None:
        return ()
    return tuple(1 if axis in row_axes else size for axis, size in enumerate(node.shape))


def serving(served: Step, kind: type[Step], inputs: list[Node], outputs: list[Node], **fields: object) -> Step:
    """A step of the plan's own. It has the place and the source line of the step that it serves."""
    name = f"({kind.__name__.lower()})"
    step = served.as_a(kind, name=name, inputs=inputs, outputs=outputs, **fields)
    return step.replace(params={}, programs=(), permutation=None)
