"""The third pass: every decision, as plain data. It holds no arrays, so it is tested and printed without compiling."""

import dataclasses

from ..label import Labels
from ..program import Program
from .draft import Draft, Held
from .results import Export, plan_result
from .rounding import Rounder
from .saving import Kept, plan_loops, plan_saving


@dataclasses.dataclass(frozen=True)
class Plan:
    program: Program  # the traced one, with its measuring, rounding and recomputation as steps, and each step's formats
    kept: list[Kept]  # the values that wait for the backward pass
    exports: list[Export]  # how each result leaves


def make_plan(program: Program, labels: Labels, scaled_results: bool) -> Plan:
    arguments = zip(program.inputs, labels.arguments, strict=True)
    draft = Draft({node: Held(leaf.stored, leaf.scale_axes) for node, leaf in arguments if leaf.stored})
    planned = Rounder(labels, draft).rewrite(program.pruned())
    plan_loops(draft)
    planned = planned.pruned()
    kept = plan_saving(planned, draft)
    exports = [plan_result(labels, index, node, scaled_results) for index, node in enumerate(program.outputs)]
    return Plan(planned, kept, exports)
