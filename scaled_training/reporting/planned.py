"""`plan`: what `autoscale` has decided for a function, as rows and as a table. It runs and compiles nothing."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..core.policy import Policy, PolicyLike
from ..core.storage import is_array
from ..transform.autoscale import Transform, resolve
from ..transform.label import Labels
from ..transform.observer import Observer
from ..transform.plan import Plan
from ..transform.plan.steps import Bound, Measure
from ..transform.plan.work import Work
from .naming import Namer, direction_of, scale_source, source_line
from .text import aligned


@dataclasses.dataclass(frozen=True, repr=False)
class PlanSummary:
    """What `st.plan` returns. `str()` of it is a table.

    Attributes:
      products: for each matmul and convolution, its `layer`, `direction`, the formats of its `lhs`, `rhs` and `result`,
        the `reason` for them, and its `operations`. `lhs_scale` and `rhs_scale` are "bounded", "measured" or "none".
      kernels: for each kernel whose matmuls no policy reaches, its `layer`, `direction`, `primitive`, `source` line and
        `operations`, which are 0 if they can't be counted.
      eight_bit_share: the share of all those operations whose operands have 8 bits or fewer, or None if there are none.
      measured_scales: how many tensors take a pass that measures them.
      bounded_scales: how many get their scales from a bound instead.
      kept: for each value that is saved for the backward pass, its `layer`, `shape`, `format` and `bytes`.
      outputs: for each result, its `path` and `format`.
      state_bytes: of the arguments that are `ScaledArray`s or belong to a state.
    """

    policy: Policy
    products: list[dict[str, Any]]
    kernels: list[dict[str, Any]]
    eight_bit_share: float | None
    measured_scales: int
    bounded_scales: int
    kept: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    state_bytes: int

    @property
    def kept_bytes(self) -> int:
        return sum(value["bytes"] for value in self.kept)

    def __str__(self) -> str:
        kept: collections.Counter[str] = collections.Counter()
        for value in self.kept:
            kept[value["format"]] += value["bytes"]
        parts = ", ".join(f"{size:,} in {format}" for format, size in kept.most_common())
        share = "there is none" if self.eight_bit_share is None else f"{self.eight_bit_share:.0%} is 8-bit"
        return "\n".join(
            [
                *self._table(),
                "",
                f"Matmul work: {share}",
                f"Scales: {self.measured_scales} measured, {self.bounded_scales} bounded",
                f"State: {self.state_bytes:,} bytes",
                f"Saved for the backward pass: {self.kept_bytes:,} bytes" + (f" ({parts})" if parts else ""),
            ]
        )

    def _table(self) -> list[str]:
        """A line for each layer's matmuls that are alike, and then for each kernel."""
        operations = collections.defaultdict(list)
        for row in self.products:
            operands = sorted((row[side], row[f"{side}_scale"]) for side in ("lhs", "rhs"))
            formats, scales = zip(*operands, strict=True)
            sources = "none" if set(scales) == {"none"} else ", ".join(scales)
            cells = row["layer"], row["direction"], " x ".join(formats), sources, row["result"], row["reason"]
            operations[cells].append(row["operations"])
        for row in self.kernels:
            reason = f"inside {row['primitive']} at {row['source']}"
            operations[row["layer"], row["direction"], "as written", "none", "-", reason].append(row["operations"])
        header = ["layer", "direction", "operands", "scales", "result", "reason", "count", "operations"]
        lines = [[*key, str(len(each)), f"{sum(each):,}" if sum(each) else "?"] for key, each in operations.items()]
        return aligned([header, *lines], text_columns=6)

    __repr__ = __str__


class _Planned(Exception):
    """Leaves the transform before it emits."""


class _Summarizer(Observer):
    def planned(self, plan: Plan, labels: Labels) -> None:
        raise _Planned(_summarize(plan, labels))


def _summarize(plan: Plan, labels: Labels) -> PlanSummary:
    paths = [leaf.path for leaf in labels.arguments]
    work, layer = Work.of(plan.program), Namer(paths)
    products = [
        {
            "layer": layer(step).name,
            "direction": direction_of(step),
            "lhs": str(step.formats[0]),
            "rhs": str(step.formats[1]),
            "lhs_scale": scale_source(step.operands[0]),
            "rhs_scale": scale_source(step.operands[1]),
            "result": str(step.result_format),
            "reason": step.reason,
            "operations": operations,
        }
        for step, operations in work.products.items()
    ]
    kernels = [
        {
            "layer": layer(step).name,
            "direction": direction_of(step),
            "primitive": step.name,
            "source": source_line(step),
            "operations": operations,
        }
        for step, operations in work.kernels.items()
    ]
    kept = [
        {
            "layer": layer(value.step).name,
            "shape": value.node.shape,
            "format": str(value.format or value.node.aval.dtype),
            "bytes": value.bytes,
        }
        for value in plan.kept
    ]
    outputs = [
        {"path": "/".join(leaf.path), "format": str(export.format or node.aval.dtype)}
        for leaf, export, node in zip(labels.results, plan.exports, plan.program.outputs, strict=True)
    ]
    state_bytes = sum(leaf.bytes for leaf in labels.arguments if leaf.stored or leaf.slot)
    steps = collections.Counter(map(type, plan.program.all_steps()))
    measured = steps[Measure] + sum(x.is_rounded_by_product for step in work.products for x in step.formats)
    return PlanSummary(
        labels.policy, products, kernels, work.eight_bit_share, measured, steps[Bound], kept, outputs, state_bytes
    )


def plan(fn: Callable[..., Any], policy: PolicyLike | None = None) -> Callable[..., PlanSummary]:
    """Returns a function that gives the formats in which `autoscale` would run `fn`, and what it would save.

        print(st.plan(train_step)(state, batch))

    It needs only shapes, so the arguments may come from `jax.eval_shape`.
    """
    transform = Transform(resolve(policy), observer=_Summarizer())
    transform(fn)  # refuses what isn't a function

    def run(*args: Any, **kwargs: Any) -> PlanSummary:
        leaves, treedef = jax.tree.flatten((fn, args, kwargs))

        def call(arrays: Sequence[Any]) -> None:
            fn, args, kwargs = jax.tree.unflatten(
                treedef, [a if x is None else x for a, x in zip(leaves, arrays, strict=True)]
            )
            transform(fn)(*args, **kwargs)

        try:
            jax.eval_shape(call, [x if is_array(x) or isinstance(x, jax.ShapeDtypeStruct) else None for x in leaves])
        except _Planned as planned:
            return planned.args[0]
        raise TypeError("st.plan can't be called inside st.autoscale, which has one plan for all of its function.")

    return run
