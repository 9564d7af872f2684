"""Writes the program out again, giving each step the type that says how to emit it."""

import jax.numpy as jnp

from ...core.formats import BFLOAT16, FLOAT32
from ...core.tracing import markers
from ..label import Labels, Role
from ..program import Call, Node, Program, Scan, Step
from ..registry import Family, Trait
from .draft import Draft, Held, serving
from .formats import between_products, plan_product
from .operands import Body, Operands
from .rows import has_row_scales
from .steps import Custom, Descale, Move, Product, Purpose, Send, Store, Transfer, Upcast, WithoutRule


class Rewriter:
    def __init__(self, labels: Labels, draft: Draft) -> None:
        self._labels, self._draft, self._operands = labels, draft, Operands(labels, draft)
        self._stacks: dict[Node, tuple[Scan, Node]] = {}  # what a forward scan stacked, and from which node
        self._aliases: dict[Node, Node] = {}  # a backward scan's slices, as the forward body's nodes
        products = [step for step in labels.flow.products if step.result in labels.live]
        self._products = {step.result: plan_product(step, labels) for step in products}
        quantized = [product.result for product, _ in self._products.values() if product.is_quantized]
        self._inexact = labels.flow.downstream(quantized)  # what has met no quantized matmul yet keeps all its bits

    def rewrite(self, program: Program) -> Program:
        steps = self._rewrite_steps(program) if program.steps else []
        return Program(list(program.inputs), steps, [self._aliased(node) for node in program.outputs])

    def _rewrite_steps(self, program: Program) -> list[Step]:
        body = Body([], program.steps[0])
        self._operands.declare(body, program.inputs)
        for traced in program.steps:
            self._operands.append(body, self._plan(traced, body))
        body.is_open = False
        return body.steps

    def _aliased(self, node: Node) -> Node:
        return self._aliases.get(node, node)

    def _plan(self, traced: Step, body: Body) -> list[Step]:
        inputs = [self._aliased(node) for node in traced.inputs]
        if traced.is_product:
            product, role = self._products.get(traced.result) or plan_product(traced, self._labels)
            body.current = product
            return self._plan_product(product.replace(inputs=inputs), role, body)
        (role,) = self._labels.roles(traced)
        step = body.current = traced.replace(inputs=inputs, parameter=role.parameter, module=role.module)
        if isinstance(step, Call):
            return [self._plan_call(step, role)]
        if self._is_rescale(step):
            return self._draft.rounding(inputs[0], Held(role.policy.activations), step, Purpose.ACTIVATION, step.result)
        step = self._typed(step, traced, role)
        if step.outputs and step.result in self._labels.demands_on(step.result).streams:
            return self._plan_stream(step, role)
        return [step]

    def _is_rescale(self, step: Step) -> bool:
        """Whether `st.dynamic_rescale` marked a value that has a scale."""
        is_marked = step.params.get("name") == markers.RESCALE
        return is_marked and step.result.is_tensor and step.result in self._labels.derived

    def _typed(self, step: Step, traced: Step, role: Role) -> Step:
        """The step with the type that says how to emit it. Labels know its operands as `traced` has them."""
        labels, held, activations = self._labels, self._draft.held, role.policy.activations
        if step.family is Family.CUSTOM:
            formats = [activations if node in labels.scaled else None for node in traced.inputs]
            return step.as_a(Custom, formats=formats) if any(formats) else step
        if step.has(Trait.TRANSFERS):
            if step.inputs[0] in held:
                held[step.result] = held[step.inputs[0]]
            return step.as_a(Transfer)
        if step.keeps_values and step.inputs[0] in held and held[step.inputs[0]].can_move:
            held.update(dict.fromkeys(step.outputs, held[step.inputs[0]]))
            return step.as_a(Move)
        if _widens_bfloat16(step) and step.result in labels.gradients:
            held[step.result] = Held(BFLOAT16)
            return step.as_a(Upcast)
        if step.origin.primitive is markers.store_p:
            return step.as_a(Store, format=labels.stored.get(step.result))
        if step.family is Family.COLLECTIVES and activations != FLOAT32 and self._can_send_narrow(step, traced):
            is_activation = traced.inputs[0] not in labels.gradients and traced.inputs[0] not in labels.weights
            return step.as_a(Send, format=between_products(role.policy) if is_activation else activations)
        if step.family is None and (step.has(Trait.UNSUPPORTED_PRODUCT) or labels.derived.intersection(traced.inputs)):
            return _without_rule(step)
        return step

    def _can_send_narrow(self, collective: Step, traced: Step) -> bool:
        if len(collective.inputs) != 1 or traced.inputs[0] not in self._labels.scaled:
            return False
        is_quantized = collective.inputs[0] in self._draft.held
        return is_quantized or collective.result not in self._labels.demands_on(collective.result).exact

    def _plan_product(self, product: Product, role: Role, body: Body) -> list[Step]:
        casts, format = [], product.result_format
        if product.formats[0].bits == 8 and not product.result.has_type(jnp.float32):
            # The backward pass can then save what the matmul wrote, where the user's array would be one more copy.
            written = Node(product.result.aval.update(dtype=jnp.dtype(jnp.float32)))
            casts = [serving(product, Descale, [written], product.outputs)]
            product = product.replace(outputs=[written])
        if product.is_quantized and product.result.has_type(jnp.float32):
            self._draft.held[product.result] = Held(
                format, is_measured=format.ceiling is None, row_axes=() if has_row_scales(product) else None
            )
            self._allow_copy(product.result, role)
        return [self._operands.prepare(product, role, role.weight and self._aliased(role.weight), body), *casts]

    def _allow_copy(self, node: Node, role: Role) -> None:
        """Lets the node be saved for the backward pass in fewer bits, unless that could change a result much."""
        format, held = between_products(role.policy), self._draft.held.get(node, Held(FLOAT32))
        bears_it = node.is_tensor and node in self._inexact and node not in self._labels.demands_on(node).fragile
        if bears_it and node not in self._labels.recomputed_from and format.bits < held.format.bits:
            self._draft.copies.setdefault(node, format)

    def _plan_stream(self, step: Step, role: Role) -> list[Step]:
        """A residual stream stays float32, as what a layer adds to it may be tiny. Its gradient is bfloat16."""
        stream, demands = step.result, self._labels.demands_on(step.result)
        self._draft.streams.add(stream)
        is_exact = stream in demands.exact or stream in demands.returned or stream not in self._inexact
        bears_bfloat16 = stream.is_tensor and stream in self._labels.gradients and not is_exact
        if bears_bfloat16 and between_products(role.policy) == BFLOAT16:
            unrounded = Node(stream.aval)
            rounding = self._draft.rounding(unrounded, Held(BFLOAT16), step, Purpose.ACTIVATION, stream)
            return [step.replace(outputs=[unrounded]), *rounding]
        if stream not in demands.plain_sums:
            self._allow_copy(stream, role)
        return [step]

    def _plan_call(self, call: Call, role: Role) -> Call:
        for program in call.programs:
            self._enter(call, program, role)
        if isinstance(call, Scan):
            return self._plan_scan(call)
        return call.replace(programs=[self.rewrite(program) for program in call.programs])

    def _enter(self, call: Call, program: Program, role: Role) -> None:
        """Carries enter dequantized, and the other operands as they are held."""
        for node in program.inputs[: call.carries]:
            self._allow_copy(node, role)
        for operand, node in call.arguments(program)[call.carries :]:
            held = self._draft.held.get(operand)
            if held is not None and isinstance(call, Scan):
                held = held.sliced()
            if held is not None and held.can_move:
                self._draft.held[node] = held

    def _plan_scan(self, scan: Scan) -> Scan:
        forward = self._join(scan) if scan.place.is_backward else None
        scan = scan.replace(programs=[self.rewrite(scan.body)], outputs=list(scan.outputs))
        if forward is not None:
            self._draft.loops.append((forward, scan))
        for stack, node in scan.stacks:
            if node in self._draft.held:
                self._draft.held[stack] = self._draft.held[node].stacked()
            if not scan.place.is_backward:
                self._stacks[stack] = scan, node
        return scan

    def _join(self, backward: Scan) -> Scan | None:
        """Lets a backward scan's body read the forward body's nodes, so that the two are planned as one program."""
        forward = next((self._stacks[stack][0] for stack, _ in backward.slices if stack in self._stacks), None)
        if forward is not None:
            in_forward_body = dict(forward.slices + forward.stacks)
            for stack, node in backward.slices:
                if stack in in_forward_body:
                    self._aliases[node] = in_forward_body[stack]
        return forward


def _widens_bfloat16(step: Step) -> bool:
    return step.has(Trait.CASTS) and step.inputs[0].has_type(jnp.bfloat16) and step.result.is_tensor


def _without_rule(step: Step) -> WithoutRule:
    if step.place.is_strict:
        raise NotImplementedError(
            f"The primitive '{step.name}', used at {step.origin.line()}, has no scaling rule. Add one with "
            "st.register_rule, or drop strict=True to run it as written."
        )
    return step.as_a(WithoutRule)
