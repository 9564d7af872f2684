"""Adds the steps that quantize a matmul's operands. Each tensor is quantized once, for all its uses."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from ...core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from ..axes import factor_axes, ragged_axes
from ..label import Labels, Role
from ..program import Node, Step
from ..registry import Trait
from .bounds import LONGEST_CONTRACTION, Bounds
from .draft import Draft, Held, serving
from .formats import between_products
from .steps import Norms, Operand, Product, Purpose, ZeroUnused


@dataclasses.dataclass(eq=False)
class Body:
    """A program that is being written, and the step that it has come to."""

    steps: list[Step]
    current: Step
    is_open: bool = True


class Operands:
    def __init__(self, labels: Labels, draft: Draft) -> None:
        self._labels, self._draft, self._bounds = labels, draft, Bounds(labels)
        self._body_of: dict[Node, Body] = {}
        self._quantized: dict[tuple[Node, Held, Body], Node] = {}
        self._masked: dict[tuple[Node, Node, int, Body], Node] = {}
        self._bounded: set[Node] = set()
        self._measured: dict[Node, Node] = {}  # each operand whose rows were measured, and the tensor that it came from

    def declare(self, body: Body, inputs: Iterable[Node]) -> None:
        self._body_of.update(dict.fromkeys(inputs, body))

    def append(self, body: Body, steps: Iterable[Step]) -> None:
        for step in steps:
            body.steps.append(step)
            self.declare(body, step.outputs)
            self._bounds.add_step(step)

    def prepare(self, product: Product, role: Role, weight: Node | None, body: Body) -> Product:
        """The matmul, reading its operands in their formats."""
        factors = []
        for node, operand, axis in zip(product.factors, product.operands, ragged_axes(product), strict=True):
            is_weight = node is weight
            waits_in_bfloat16 = self._is_loose_gradient(node) and between_products(role.policy) == BFLOAT16
            if axis is not None and operand.format.ceiling is not None:
                node = self._without_unused_rows(node, product.inputs[2], axis, body)
            if operand.format.is_integer_rows and waits_in_bfloat16:
                # Its two matmuls measure and quantize it in several passes, so it has to be written to memory.
                node = self._quantize(node, Held(BFLOAT16), Purpose.ACTIVATION, body)
            factors.append(self._in_format(node, operand, body))
            # To save an 8-bit operand costs only a byte for each entry.
            if (product.is_for_speed or operand.format.bits == 8) and not operand.format.is_rounded_by_product:
                self._draft.kept_operands[factors[-1]] = is_weight
        lhs, rhs = (
            dataclasses.replace(operand, is_bounded=node in self._bounded)
            for node, operand in zip(factors, product.operands, strict=True)
        )
        product = product.replace(inputs=factors + product.inputs[2:], operands=(lhs, rhs))
        if self._has_bounded_rows(product):
            self._add_norms(product, body)
        return product

    def _is_loose_gradient(self, node: Node) -> bool:
        """One that the user has in bfloat16 counts too, as XLA may compute and write it in float32."""
        return node.size > 1 and node in self._labels.gradients and node not in self._draft.held

    def _without_unused_rows(self, node: Node, sizes: Node, axis: int, body: Body) -> Node:
        key = node, sizes, axis, body
        if key not in self._masked:
            self._masked[key] = Node(node.aval)
            self.append(body, [serving(body.current, ZeroUnused, [node, sizes], [self._masked[key]], axis=axis)])
        return self._masked[key]

    def _in_format(self, node: Node, operand: Operand, body: Body) -> Node:
        is_typed_so = operand.format.ceiling is None and node.dtype == operand.format.dtype
        # A float16 convolution shifts its operands down from the ceiling, and would flush data that is far below it.
        needs_full_range = operand.format == FLOAT16 and body.current.has(Trait.CONVOLVES)
        ready = Held(operand.format), Held(operand.format, is_given=not needs_full_range)
        is_ready = is_typed_so or self._draft.held.get(node) in ready
        if is_ready or operand.format == FLOAT32 or operand.format.is_rounded_by_product:
            return node
        return self._quantize(node, Held(operand.format, row_axes=operand.row_axes), Purpose.OPERAND, body)

    def _quantize(self, node: Node, wanted: Held, purpose: Purpose, reader: Body) -> Node:
        """In the program that made the node, so outside any loop that only reads it."""
        body = self._body_of.get(node, reader)
        if not body.is_open and (node, wanted, body) not in self._quantized:
            body = reader
        if (node, wanted, body) not in self._quantized:
            bound = self._bounds.formula(node, wanted.format, wanted.row_axes) if wanted.row_axes else None
            self.append(body, self._draft.rounding(node, wanted, self._served(node, body), purpose, bound=bound))
            self._quantized[node, wanted, body] = body.steps[-1].result
            if bound is not None:
                self._bounded.add(body.steps[-1].result)
            elif wanted.row_axes:
                self._measured[body.steps[-1].result] = node
        return self._quantized[node, wanted, body]

    def _served(self, node: Node, body: Body) -> Step:
        """A checkpoint quantizes a tensor as it recomputes it, even if only a backward matmul reads the result."""
        maker = self._labels.flow.maker.get(node)
        if maker is not None and maker.place.is_recomputed and self._body_of.get(node) is body:
            return body.current.replace(place=maker.place)
        return body.current

    def _has_bounded_rows(self, product: Product) -> bool:
        """Whether it is an FP8 matmul whose result starts with the rows of a measured left operand."""
        if product.factors[0] not in self._measured or product.has(Trait.CONVOLVES) or product.formats[1].bits != 8:
            return False
        left, right = factor_axes(product)
        rows = [*left.batch, *left.free]
        keeps_order = rows == sorted(rows) and list(right.batch) == sorted(right.batch)
        stay_first = list((product.permutation or range(len(rows)))[: len(rows)]) == list(range(len(rows)))
        terms = math.prod(product.factors[0].shape[axis] for axis in left.contracted)
        has_row_scales = product.operands[0].row_axes == left.contracted
        return keeps_order and stay_first and has_row_scales and terms <= LONGEST_CONTRACTION

    def _add_norms(self, product: Product, body: Body) -> None:
        """XLA finds the rows' norms in the pass that measures them. These steps are dropped if no bound reads them."""
        (x, weight), (left, right) = product.factors, factor_axes(product)

        def norms(source: Node, operand: Node, format: Format, axes: tuple[int, ...], kept: tuple[int, ...]) -> Node:
            result = Node(jax.core.ShapedArray(tuple(operand.shape[axis] for axis in kept), jnp.float32))
            self.append(
                body, [serving(product, Norms, [source, operand], [result], format=format, axes=axes, kept=kept)]
            )
            return result

        self._bounds.add_matmul(
            product.result,
            row_norms=norms(self._measured[x], x, product.formats[0], left.contracted, (*left.batch, *left.free)),
            column_norms=norms(weight, weight, product.formats[1], right.contracted, right.batch),
        )
