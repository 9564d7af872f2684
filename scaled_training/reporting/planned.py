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
from ..transform.plan.steps import Product
from .naming import direction_of, layer_of
from .text import aligned


@dataclasses.dataclass(frozen=True, repr=False)
class PlanSummary:
    """What `st.plan` returns. `str()` of it is a table.

    Attributes:
      products: for each matmul and convolution, its `layer`, `direction`, the formats of its `lhs`, `rhs` and `result`,
        and the `reason` for them.
      kept: for each value that waits for the backward pass, its `layer`, `shape`, `format` and `bytes`.
      outputs: for each result, its `path` and `format`.
      state_bytes: of the arguments that are `ScaledArray`s or belong to a state.
    """

    policy: Policy
    products: list[dict[str, Any]]
    kept: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    state_bytes: int

    @property
    def kept_bytes(self) -> int:
        return sum(value["bytes"] for value in self.kept)

    def __str__(self) -> str:
        counts = collections.Counter(
            (row["layer"], row["direction"], " x ".join(sorted((row["lhs"], row["rhs"]))), row["result"], row["reason"])
            for row in self.products
        )
        header = ["layer", "direction", "operands", "result", "reason", "products"]
        kept: collections.Counter[str] = collections.Counter()
        for value in self.kept:
            kept[value["format"]] += value["bytes"]
        parts = ", ".join(f"{size:,} in {format}" for format, size in kept.most_common())
        return "\n".join(
            [
                *aligned([header, *([*key, str(count)] for key, count in counts.items())], text_columns=5),
                "",
                f"State: {self.state_bytes:,} bytes",
                f"Kept for the backward pass: {self.kept_bytes:,} bytes" + (f" ({parts})" if parts else ""),
            ]
        )

    __repr__ = __str__


class _Planned(Exception):
    """Leaves the transform before it emits."""


class _Summarizer(Observer):
    def planned(self, plan: Plan, labels: Labels) -> None:
        raise _Planned(_summarize(plan, labels))


def _summarize(plan: Plan, labels: Labels) -> PlanSummary:
    paths = [leaf.path for leaf in labels.arguments]
    products = [
        {
            "layer": layer_of(step, paths).name,
            "direction": direction_of(step),
            "lhs": str(step.formats[0]),
            "rhs": str(step.formats[1]),
            "result": str(step.result_format),
            "reason": step.reason,
        }
        for step in plan.program.all_steps()
        if isinstance(step, Product)
    ]
    kept = [
        {
            "layer": layer_of(value.step, paths).name,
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
    return PlanSummary(labels.policy, products, kept, outputs, state_bytes)


def plan(fn: Callable[..., Any], policy: PolicyLike | None = None) -> Callable[..., PlanSummary]:
    """Returns a function that gives the formats in which `autoscale` would run `fn`, and what it would keep.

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
