"""Writes the program out again with every rounding as a step. An operand is rounded once, for all its uses."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from ...core.formats import BFLOAT16, FLOAT32, Format
from ...core.tracing import markers
from ..label import Labels, Role
from ..label.flow import keeps_values
from ..program import Node, Program, Step
from ..registry import UNSUPPORTED_MATMULS, Family, family_of
from .draft import Draft, Held
from .formats import between_products, choose

NO_RULE = "no rule"


@dataclasses.dataclass(eq=False)
class _Scope:
    """A program that is being written, and the step that it has come to."""

    steps: list[Step]
    current: Any = None
    is_open: bool = True


class Rounder:
    def __init__(self, labels: Labels, draft: Draft) -> None:
        self._labels, self._draft = labels, draft
        self._homes: dict[Node, _Scope] = {}
        self._operands: dict[tuple[Node, Format, _Scope], Node] = {}
        self._stacks: dict[Node, tuple[Step, Node]] = {}  # what a forward scan stacked, and from which node
        self._aliases: dict[Node, Node] = {}
        self._choices = {step: choose(step, labels) for step in labels.flow.products}
        narrow = [step.outputs[0] for step, (choice, _) in self._choices.items() if choice.lhs != FLOAT32]
        self._inexact = labels.flow.downstream(narrow)  # what has met no rounding yet keeps all its bits

    def rewrite(self, program: Program) -> Program:
        scope = _Scope([])
        self._homes.update(dict.fromkeys(program.inputs, scope))
        for step in program.steps:
            scope.current = step
            for planned in self._plan(step, scope):
                scope.steps.append(planned)
                self._homes.update(dict.fromkeys(planned.outputs, scope))
        scope.is_open = False
        return Program(list(program.inputs), scope.steps, [self._aliases.get(x, x) for x in program.outputs])

    def _plan(self, traced: Step, scope: _Scope) -> list[Step]:
        labels, draft, family = self._labels, self._draft, family_of(traced)
        choice, role = self._choices.get(traced) or (None, labels.roles(traced)[0])
        inputs = [self._aliases.get(node, node) for node in traced.inputs]
        step = traced.replace(inputs=inputs, choice=choice, parameter=role.parameter, module=role.module)
        scope.current = step
        result = step.outputs[0] if step.outputs else Node(None)
        if choice is not None:
            step.inputs[:2] = [
                self._operand(x, f, scope) for x, f in zip(inputs, (choice.lhs, choice.rhs), strict=False)
            ]
            if choice.lhs != FLOAT32 and result.has_type(jnp.float32):
                draft.held[result] = Held(choice.result, is_measured=choice.result.ceiling is None)
                self._allow_copy(result, role)
        elif step.programs:
            self._plan_call(step, role)
        elif step.params.get("name") == markers.RESCALE and _is_tensor(result) and result in labels.derived:
            return draft.rounding(inputs[0], role.policy.activations, step, "activation", result)
        elif keeps_values(step) and inputs[0] in draft.held and draft.held[inputs[0]].can_move:
            draft.held.update(dict.fromkeys(step.outputs, draft.held[inputs[0]]))
            step.choice = draft.held[inputs[0]].format
        elif step.name == markers.store_p.name:
            step.choice = labels.stored.get(result)
        elif family is Family.CUSTOM:
            step.choice = [role.policy.activations if x in labels.scaled else None for x in traced.inputs]
        elif family is Family.COLLECTIVES:
            is_precious = inputs[0] not in draft.held and result in labels.needs.exact
            if len(inputs) == 1 and traced.inputs[0] in labels.scaled and not is_precious:
                step.choice = role.policy.activations if role.policy.activations != FLOAT32 else None
        elif family is None and (step.name in UNSUPPORTED_MATMULS or not labels.derived.isdisjoint(traced.inputs)):
            step.choice = _without_rule(step)
        return self._plan_anchor(step, role) if result in labels.streams or result in labels.costly else [step]

    def _allow_copy(self, node: Node, role: Role) -> None:
        format, held = between_products(role.policy), self._draft.held.get(node, Held(FLOAT32))
        bears_it = _is_tensor(node) and node in self._inexact and node not in self._labels.needs.fragile
        if bears_it and format.bits < held.format.bits:
            self._draft.copies.setdefault(node, format)

    def _plan_anchor(self, step: Step, role: Role) -> list[Step]:
        """It has to cross memory, in bfloat16 if that loses no change. A forward stream's changes may be tiny."""
        (node, *others), labels = step.outputs, self._labels
        self._draft.anchors.add(node)
        is_exact = others or node in labels.needs.exact or node in labels.returned or node not in self._inexact
        bears_it = not is_exact and (node in labels.costly or node in labels.gradients) and _is_tensor(node)
        if not bears_it or between_products(role.policy) != BFLOAT16:
            if node not in labels.plain_sums:
                self._allow_copy(node, role)
            return [step]
        unrounded = Node(node.aval)
        return [step.replace(outputs=[unrounded]), *self._draft.rounding(unrounded, BFLOAT16, step, "activation", node)]

    def _operand(self, node: Node, format: Format, scope: _Scope) -> Node:
        """Rounded in the program that made it, so outside any loop that only reads it. Blocks depend on the product."""
        if format == FLOAT32 or format.block_size or self._draft.held.get(node) == Held(format):
            return node
        home = self._homes.get(node, scope)
        if not home.is_open and (node, format, home) not in self._operands:
            home = scope
        if (node, format, home) not in self._operands:
            steps = self._draft.rounding(node, format, home.current, "operand")
            home.steps += steps
            self._operands[node, format, home] = steps[-1].outputs[0]
        return self._operands[node, format, home]

    def _plan_call(self, step: Step, role: Role) -> None:
        draft, is_scan = self._draft, step.name == "scan"
        carries = len(step.inputs) if step.name == "while" else step.params.get("carries", 0)
        for program in step.programs:
            for node in program.inputs[:carries]:
                self._allow_copy(node, role)
            for operand, node in zip(step.inputs[::-1], program.inputs[carries:][::-1], strict=False):
                if (held := draft.held.get(operand)) and (held := held.sliced() if is_scan else held) and held.can_move:
                    draft.held[node] = held
        if step.name == "remat2" and role.policy.activations != FLOAT32:
            for node in step.captured():
                maker = self._labels.flow.maker.get(node)
                self._allow_copy(self._aliases.get(node, node), self._labels.roles(maker)[0] if maker else role)
        forward = self._join(step, carries) if is_scan and step.place.is_backward else None
        step.programs = [self.rewrite(program) for program in step.programs]
        if forward is not None:
            draft.loops.append((forward, step))
        if is_scan:
            step.outputs = list(step.outputs)
            for stacked, node in list(zip(step.outputs, step.programs[0].outputs, strict=True))[carries:]:
                if node in draft.held:
                    draft.held[stacked] = draft.held[node].stacked()
                if not step.place.is_backward:
                    self._stacks[stacked] = step, node

    def _join(self, backward: Step, carries: int) -> Step | None:
        """Lets a backward scan's body read the forward body's nodes, so that the two are planned as one program."""
        slices = list(zip(backward.inputs, backward.programs[0].inputs, strict=True))[carries:]
        forward = next((self._stacks[x][0] for x, _ in slices if x in self._stacks), None)
        if forward is not None:
            operands = list(zip(forward.inputs, forward.programs[0].inputs, strict=True))
            shared = dict(operands[forward.params["carries"] :])
            shared |= {stacked: node for stacked, (step, node) in self._stacks.items() if step is forward}
            self._aliases.update({node: shared[x] for x, node in slices if x in shared})
        return forward


def _is_tensor(node: Node) -> bool:
    return node.has_type(jnp.float32) and node.size > 1


def _without_rule(step: Step) -> str:
    if step.place.is_strict:
        raise NotImplementedError(
            f"The primitive '{step.name}', used at {step.source()}, has no scaling rule. Add one with "
            "st.register_rule, or drop strict=True to run it in float32."
        )
    return NO_RULE
