"""Makes the forward pass save the values that the cost model chooses. The rest is recomputed where it is read."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax

from ...core.formats import Format
from ..program import Node, Program, Scan, Step
from .costs import Wait, cost_of_keeping, find_ready_weights, find_recomputable, find_written
from .cut import minimum_cut
from .draft import Draft, Held, serving
from .steps import Keep, Purpose, Quantize


@dataclasses.dataclass(frozen=True)
class Kept:
    """A value that waits for the backward pass. `step` made it. Without a format, it has its traced type."""

    step: Step
    node: Node
    format: Format | None
    bytes: int


class _Forward:
    """The steps before a backward pass, and the values of theirs that are saved for it."""

    def __init__(
        self, draft: Draft, steps: Sequence[Step], needed: Sequence[Node], carries: Sequence[Node], wait: Wait
    ) -> None:
        """A loop's `carries` cost memory to save, as the steps' own results do. Other inputs are there anyway."""
        self._draft = draft
        self._order = {step: index for index, step in enumerate(steps)}
        self.makers = {node: step for step in steps for node in step.outputs}
        self._own = {*self.makers, *carries}
        self.kept = self._cut(
            self._own_among(needed), find_recomputable(steps, draft, wait), find_written(steps, draft)
        )

    def _own_among(self, nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if node in self._own]

    def _cut(self, needed: list[Node], recomputable: set[Node], written: set[Node]) -> set[Node]:
        costs, made_from, frontier = {}, {}, list(needed)
        while frontier:
            node = frontier.pop()
            if node in costs:
                continue
            costs[node] = cost_of_keeping(node, node in written, self._draft)
            if node in recomputable:
                made_from[node] = self._own_among(self.makers[node].inputs)
                frontier += made_from[node]
        return minimum_cut(costs, made_from, needed) if needed else set()

    def copy(self, node: Node, served: Step, steps: list[Step]) -> Node:
        """The node as it is saved. The forward pass goes on with the original, so it doesn't depend on the cut."""
        if node not in self._draft.copies:
            return node
        steps += self._draft.rounding(node, Held(self._draft.copies[node]), served, Purpose.ACTIVATION)
        return steps[-1].result

    def recompute(self, wanted: Iterable[Node], known: dict[Node, Node]) -> list[Step]:
        """Steps that make the wanted nodes from the known ones. It adds what they make to `known`."""
        steps = []
        for step in sorted(self._missing_steps(wanted, known), key=self._order.__getitem__):
            again = step.reading(known).replace(outputs=[self._draft.like(node) for node in step.outputs])
            steps.append(again.replace(repeats=step.result) if isinstance(again, Quantize) else again)
            for old, new in zip(step.outputs, again.outputs, strict=True):
                known.setdefault(old, new)
        return steps

    def _missing_steps(self, wanted: Iterable[Node], known: dict[Node, Node]) -> set[Step]:
        missing, frontier = set(), list(wanted)
        while frontier:
            node = frontier.pop()
            maker = self.makers.get(node)
            if maker is not None and node not in known and maker not in missing:
                missing.add(maker)
                frontier += maker.inputs
        return missing


def plan_loops(draft: Draft) -> None:
    """Each forward scan stacks the values that it saves, and its backward scan recomputes the rest of an iteration."""
    for forward, backward in draft.loops:
        _plan_loop(forward, backward, draft)


def _plan_loop(forward: Scan, backward: Scan, draft: Draft) -> None:
    needed, carries = backward.body.captured(), forward.body.inputs[: forward.carries]
    before = _Forward(draft, forward.body.steps, needed, carries, Wait.IN_A_STACK)
    known = {}

    def hand_over(node: Node, as_kept: Node, stack: Node) -> None:
        known[node] = draft.like(as_kept)
        backward.body.inputs.append(known[node])
        backward.inputs.append(stack)

    for stack, node in forward.slices:
        hand_over(node, node, stack)
    for node in [node for node in (*carries, *before.makers) if node in before.kept]:
        copy = before.copy(node, before.makers.get(node, forward), forward.body.steps)
        forward.body.outputs.append(copy)
        forward.outputs.append(draft.stack_of(copy, forward.length))
        hand_over(node, copy, forward.outputs[-1])

    recomputed = before.recompute(needed, known)
    body = backward.body.reading(known)
    backward.programs = [Program(body.inputs, recomputed + body.steps, body.outputs)]


def plan_saving(program: Program, draft: Draft, in_backward: bool = False) -> list[Kept]:
    """Rewrites a program and those inside it. Returns what they save, apart from what a backward step holds briefly."""
    kept_inside = []
    for step in program.steps:
        for inner in step.programs:
            kept_inside += plan_saving(inner, draft, in_backward or step.place.is_backward)
    saver = _Saver(program, draft, in_backward)
    program.steps = saver.steps
    return [] if in_backward else saver.kept() + kept_inside


class _Saver:
    """Writes one program's steps again: with copies in the forward pass, and recomputation in the backward one."""

    def __init__(self, program: Program, draft: Draft, in_backward: bool) -> None:
        needed = [node for step in program.steps if step.place.is_backward for node in step.reads()]
        forward = [step for step in program.steps if not step.place.is_backward]
        self._draft = draft
        wait = Wait.BRIEFLY if in_backward else Wait.IN_PLACE
        # Forward values, as the backward pass has them.
        self._known = {node: node for node in find_ready_weights(forward, wait)}
        needed = [node for node in needed if node not in self._known]
        self._before = _Forward(draft, forward, needed, carries=(), wait=wait)
        self._waiting: dict[Node, Node] = {}  # saved values that aren't behind a barrier yet
        self.steps: list[Step] = []
        for step in program.steps:
            if step.place.is_backward:
                self._add_backward(step)
            else:
                self._add_forward(step)

    def kept(self) -> list[Kept]:
        kept = []
        for node, copy in self._known.items():
            if node in self._before.kept:
                format = self._draft.held[copy].format if copy in self._draft.held else None
                kept.append(Kept(self._before.makers[node], node, format, self._draft.bytes(copy)))
        return kept

    def _add_forward(self, step: Step) -> None:
        self.steps.append(step)
        for node in step.outputs:
            if node in self._before.kept:
                copy = self._before.copy(node, step, self.steps)
                is_held_anyway = (step.programs and copy is node) or not isinstance(node.aval, jax.core.ShapedArray)
                (self._known if is_held_anyway else self._waiting)[node] = copy

    def _add_backward(self, step: Step) -> None:
        wanted = [node for node in step.reads() if node in self._before.makers]
        if not wanted:
            self.steps.append(step)
            return
        if self._waiting:
            copies = list(self._waiting.values())
            self.steps.append(serving(step, Keep, copies, [self._draft.like(copy) for copy in copies]))
            self._known.update(zip(self._waiting, self.steps[-1].outputs, strict=True))
            self._waiting = {}
        self.steps += self._before.recompute(wanted, self._known)
        self.steps.append(step.reading(self._known))
