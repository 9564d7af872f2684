"""Chooses what the forward pass keeps for the backward one. The rest is recomputed where it is read."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from ...core.formats import Format
from ..label.needs import Need
from ..program import Node, Program, Step
from ..registry import Family, family_of
from .cut import minimum_cut
from .draft import KEEP, ROUND, Draft
from .formats import Choice

_CHEAP = (Family.MOVES, Family.SELECTS, Family.ARITHMETIC, Family.SMOOTH, Family.SENSITIVE, Family.COMPARES)
_NOT_ENTRYWISE = ("cum", "gather", "reduce_m", "reduce_window", "scatter", "optimization_barrier", "device_put")
# A softmax that keeps no row maxima or sums is one kernel on a GPU. That is slow to compile, and pays in long contexts.
_ONE_KERNEL_GROWTH = 4


@dataclasses.dataclass(frozen=True)
class Kept:
    """A value that waits for the backward pass. `step` made it. Without a format, it has its traced type."""

    step: Step
    node: Node
    format: Format | None
    bytes: int


class _Forward:
    """The steps before a backward pass, and the values of theirs that it keeps. `given` inputs cost memory to keep."""

    def __init__(self, draft: Draft, steps: list[Step], needed: list[Node], given: list[Node], again: float) -> None:
        self._draft, self._order = draft, {step: index for index, step in enumerate(steps)}
        self.makers = {node: step for step in steps for node in step.outputs}
        needed = [node for node in needed if node in self.makers or node in given]
        costs, made_from, frontier, cheap = {}, {}, list(needed), _find_cheap(draft, steps, again)
        while frontier:
            if (node := frontier.pop()) not in costs:
                costs[node] = max(draft.bytes(node, copied=True), 1)
                if node in cheap:
                    made_from[node] = [x for x in self.makers[node].inputs if x in self.makers or x in given]
                    frontier += made_from[node]
        self.kept = minimum_cut(costs, made_from, needed) if needed else set()

    def copy(self, node: Node, served: Step, steps: list[Step]) -> Node:
        """The node as it is kept. The forward pass goes on with the original, so it doesn't depend on the cut."""
        if node in self._draft.copies:
            steps += self._draft.rounding(node, self._draft.copies[node], served, "activation")
            return steps[-1].outputs[0]
        return node

    def recompute(self, wanted: Iterable[Node], known: dict[Node, Node]) -> list[Step]:
        """Steps that make the wanted nodes from the known ones. It adds what they make to `known`."""
        missing, frontier = set(), list(wanted)
        while frontier:
            if (node := frontier.pop()) in self.makers and node not in known and self.makers[node] not in missing:
                missing.add(self.makers[node])
                frontier += self.makers[node].inputs
        steps = []
        for step in sorted(missing, key=self._order.__getitem__):
            params = {**step.params, "again": step.outputs[0]} if step.name == ROUND else step.params
            steps.append(step.reading(known).replace(params=params, outputs=list(map(self._draft.like, step.outputs))))
            for old, new in zip(step.outputs, steps[-1].outputs, strict=True):
                known.setdefault(old, new)
        return steps


def _find_cheap(draft: Draft, steps: list[Step], again: float) -> set[Node]:
    """What may be recomputed: entrywise steps, and attention's scores if over `again` times their operands' size."""
    cheap, one_kernel, anchors = set[Node](), set[Node](), set(draft.anchors)
    for step in (step for step in steps if step.place.is_differentiated and not step.eqn.effects):
        is_entrywise = step.name == ROUND or (family_of(step) in _CHEAP and not step.name.startswith(_NOT_ENTRYWISE))
        if (
            step.name == "eq"
            and len({x.size for x in step.inputs if x.has_type(jnp.floating) and not x.is_literal}) > 1
        ):
            continue  # it finds a maximum, and one bit's difference in a recomputation would find none
        if step.name == "dot_general" and step.params["dimension_numbers"][1][0] and not step.parameter:
            growth = step.outputs[0].size / max(sum(node.size for node in step.inputs), 1)
            if isinstance(step.choice, Choice) and step.choice.need is Need.SOFTMAX and growth > again:
                (one_kernel if growth >= _ONE_KERNEL_GROWTH else cheap).update(step.outputs)
                anchors.update(step.inputs)  # so that the scores come out the same
        elif (is_entrywise or step.name in ("reduce_max", "reduce_sum")) and not one_kernel.isdisjoint(step.inputs):
            # Probabilities in bfloat16 are kept: making them again would take a second kernel.
            (anchors if step.name == ROUND and len(step.inputs) == 1 else one_kernel).update(step.outputs)
        elif is_entrywise:
            cheap.update(step.outputs)
    return (cheap | one_kernel) - anchors


def plan_loops(draft: Draft) -> None:
    """Each forward scan stacks the values that it keeps, and its backward scan recomputes the rest of an iteration."""
    for forward, backward in draft.loops:
        (first,), (second,), carries = forward.programs, backward.programs, forward.params["carries"]
        needed = second.captured()
        before = _Forward(draft, first.steps, needed, first.inputs[:carries], again=0)
        stacks = dict(list(zip(first.inputs, forward.inputs, strict=True))[carries:])
        known = {}
        for node in [*stacks, *(node for node in (*first.inputs, *before.makers) if node in before.kept)]:
            copy = node if node in stacks else before.copy(node, before.makers.get(node, forward), first.steps)
            if node not in stacks:
                shape, held = (forward.params["length"], *node.shape), draft.held.get(copy)
                stacks[node] = draft.like(node, held and held.stacked(), jax.core.ShapedArray(shape, node.aval.dtype))
                first.outputs.append(copy)
                forward.outputs.append(stacks[node])
            known[node] = draft.like(copy)
            second.inputs.append(known[node])
            backward.inputs.append(stacks[node])
        recomputed = before.recompute(needed, known)
        second.steps = recomputed + [step.reading(known) for step in second.steps]
        second.outputs = [known.get(node, node) for node in second.outputs]


def plan_saving(program: Program, draft: Draft, is_backward: bool = False) -> list[Kept]:
    """Rewrites a program and those inside it. Returns what they keep, apart from what a backward step holds briefly."""
    calls = [(each, is_backward or step.place.is_backward) for step in program.steps for each in step.programs]
    inner = [kept for each, in_backward in calls for kept in plan_saving(each, draft, in_backward)]
    needed = [node for step in program.steps if step.place.is_backward for node in step.reads()]
    forward = [step for step in program.steps if not step.place.is_backward]
    before = _Forward(draft, forward, needed, [], again=math.inf if is_backward else 1)
    steps: list[Step] = []
    known: dict[Node, Node] = {}
    waiting: dict[Node, Node] = {}
    for step in program.steps:
        if not step.place.is_backward:
            steps.append(step)
            for node in filter(before.kept.__contains__, step.outputs):
                copy = before.copy(node, step, steps)
                is_held_anyway = (step.programs and copy is node) or not isinstance(node.aval, jax.core.ShapedArray)
                (known if is_held_anyway else waiting)[node] = copy
            continue
        wanted = [node for node in step.reads() if node in before.makers]
        if wanted and waiting:
            results = [draft.like(node) for node in waiting.values()]
            steps.append(step.replace(name=KEEP, inputs=[*waiting.values()], outputs=results, programs=[], choice=None))
            known.update(zip(waiting, results, strict=True))
            waiting = {}
        steps += before.recompute(wanted, known)
        steps.append(step.reading(known) if wanted else step)
    program.steps = steps
    formats = {node: draft.held[copy].format for node, copy in known.items() if copy in draft.held}
    own = [Kept(before.makers[x], x, formats.get(x), draft.bytes(known[x])) for x in known if x in before.kept]
    return [] if is_backward else own + inner
