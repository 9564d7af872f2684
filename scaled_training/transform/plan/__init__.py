"""The third pass: every decision, as plain data. It holds no arrays, so it is tested and printed without compiling."""

import dataclasses

from ..label import Labels
from ..program import Program
from .draft import Draft, Held
from .results import Export, plan_results
from .rewriting import Rewriter
from .saving import Kept, plan_loops, plan_saving


@dataclasses.dataclass(frozen=True)
class Plan:
    """
    Attributes:
      program: the traced one, in which each step that isn't run as written has one of the types of `steps`.
      kept: the values that are saved for the backward pass.
      exports: how each result leaves.
    """

    program: Program
    kept: list[Kept]
    exports: list[Export]


def make_plan(labels: Labels, plain_results: bool) -> Plan:
    draft = Draft()
    for node, leaf in zip(labels.program.inputs, labels.arguments, strict=True):
        if leaf.stored:
            draft.held[node] = Held(leaf.stored, leaf.scale_axes, is_given=True)
    program = Rewriter(labels, draft).rewrite(labels.program.pruned())
    plan_loops(draft)
    program = program.pruned()
    kept = plan_saving(program, draft)
    return Plan(program, kept, plan_results(labels, plain_results))
