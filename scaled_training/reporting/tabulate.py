"""`Report`: the findings as attributes, text and plain data."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.policy import Policy
from ..transform.plan.work import Work
from .accuracy import Errors
from .naming import source_line
from .rows import Row, label_of
from .search import Findings
from .text import aligned

_WORST_SHOWN = 3


class Report:
    """What `st.report` found. `str()` of it is a table and a summary.

    Attributes:
      verdict: one line that says whether the results can be trusted.
      is_accurate: whether they can: nothing is flagged, too far from float32, or non-finite.
      error: the relative L2 error against float32, of the gradients together or of the other results together,
        whichever is larger.
      errors: each float result's own, by its path.
      cosine: between the whole gradient and float32's, or None if there is no gradient.
      storage_error: an estimate of what `error` leaves out: the effect of storing the `ScaledArray` arguments.
      flagged_outputs: the paths of the results whose own error is too large.
      flagged_layers: the layers and parameters that cause too large an error, in the results or of their own.
      flagged_casts: the `source`, `dtype` and `layer` of each cast in your code that does. No policy mends those.
      suggested_policy: the narrowest policy that was found to work, or else the report's own.
      suggested_overrides: its new overrides.
      rows: a dict for each layer, direction and iteration of a scanned stack, in the order that they ran.
      worst_layers: layer names, from the largest rounding error of their own down.
      first_non_finite: the `layer`, `direction`, `primitive` and `source` of the first NaN or infinity, or None.
      without_rule: the `primitive`, `source` and `count` of each use that ran in float32 for lack of a rule.
      measured_rescales: the places in the program where a maximum is measured to choose a scale.
      eight_bit_share: the share of the matmul work whose operands have 8 bits or fewer, or None if there is no work.
      narrow_share: the same, for operands that the policy gives 16 bits or fewer.
      loose_bounds: the `layer`, `direction` and `underflow` of each operand that loses entries to a loose bound.
    """

    def __init__(
        self,
        policy: Policy,
        rows: Sequence[Row],
        leaf_errors: dict[str, float],
        errors: Errors,
        found: Findings,
        without_rule: Mapping[tuple[str, str], int],
        measured_rescales: int,
        work: Work,
        first_non_finite: dict[str, str] | None,
    ) -> None:
        self.policy, self._found = policy, found
        self.error, self.errors, self.cosine = max(errors.forward, errors.gradient), leaf_errors, errors.cosine
        self._limit = found.limits.gradient if errors.gradient > errors.forward else found.limits.forward
        self.storage_error = found.storage_error
        self.flagged_outputs, self.flagged_casts = found.outputs, found.casts
        names = [
            *(layer.name for layer in (*found.parameters, *found.layers)),
            *(cast["layer"] for cast in found.casts),
        ]
        self.flagged_layers = list(dict.fromkeys(names))
        self.suggested_policy, self.suggested_overrides = found.policy or policy, found.overrides
        self.rows = [row.figures for row in rows]
        self._ranked = sorted((row for row in self.rows if row["error"] > 0), key=lambda row: -row["error"])
        self.worst_layers = list(dict.fromkeys(row["layer"] for row in self._ranked))
        self.first_non_finite = first_non_finite
        self.without_rule = [{"primitive": p, "source": line, "count": n} for (p, line), n in without_rule.items()]
        self.measured_rescales = measured_rescales
        self.eight_bit_share, self.narrow_share = work.eight_bit_share, work.quantized_share
        kernels = (f"{step.name} at {source_line(step)}" for step, operations in work.kernels.items() if operations)
        self._out_of_reach = list(dict.fromkeys(kernels))
        self.loose_bounds = [bound for row in rows for bound in row.loose_bounds]
        self._misses_gradient = found.has_backward_pass and not errors.is_gradient.any()
        self.is_accurate = bool(leaf_errors) and not (found.is_inaccurate or self.flagged_layers or first_non_finite)

    @property
    def verdict(self) -> str:
        if self.narrow_share is None:
            return self._judgement()
        share = f" {self.eight_bit_share:.0%} of the matmul work is 8-bit"
        if self.policy.operands.bits > 8:
            share += f", and {self.narrow_share:.0%} has 16 bits or fewer"
        hidden = f", and no policy reaches the matmuls inside {_some(self._out_of_reach)}" if self._out_of_reach else ""
        return f"{self._judgement()}{share}{hidden}."

    def _judgement(self) -> str:
        cosine = "" if self.cosine is None else f", gradient cosine {self.cosine:.3f}"
        figures = f"error {_percent(self.error)} against float32{cosine}; its formats explain up to {self._limit:.1%}"
        if self.is_accurate:
            unseen = " Its gradient could not be compared: report on that by itself." if self._misses_gradient else ""
            return f"Verdict: accurate ({figures}).{unseen}"
        if not self.errors:
            return "Verdict: NOT CHECKED. The function returns no float array to compare."
        causes = [f"the {cast['dtype']} at {cast['source']}" for cast in self.flagged_casts]
        causes += [f"the stored {parameter.name}" for parameter in self._found.parameters]
        causes += [layer.name for layer in self._found.layers]
        if self.first_non_finite:
            return (
                f"Verdict: NOT FINITE, from {self.first_non_finite['layer']} at {self.first_non_finite['source']} on."
            )
        outputs = f" Far off: {_some(self.flagged_outputs)}." if any(self.flagged_outputs) else ""
        return f"Verdict: INACCURATE ({figures}).{outputs}" + (f" Caused by {_some(causes)}." if causes else "")

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain data that `json` can write. An infinite error is None."""
        fields = [
            "verdict",
            "is_accurate",
            "cosine",
            "flagged_outputs",
            "flagged_layers",
            "flagged_casts",
            "suggested_overrides",
            "rows",
            "worst_layers",
            "first_non_finite",
            "without_rule",
            "measured_rescales",
            "eight_bit_share",
            "narrow_share",
            "loose_bounds",
        ]
        return {
            "policy": repr(self.policy),
            "suggested_policy": repr(self.suggested_policy),
            "error": _finite(self.error),
            "errors": {name: _finite(error) for name, error in self.errors.items()},
            "storage_error": _finite(self.storage_error),
            **{field: getattr(self, field) for field in fields},
        }

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each tensor's range against its format's limits, to a PNG or another image file."""
        from .draw import draw_ranges  # matplotlib is slow to import

        draw_ranges(self.rows, path)

    def __str__(self) -> str:
        header = ["layer", "direction", "format", "scale", "underflow", "saturated", "non-finite", "error"]
        table = [header] + [
            [
                label_of(row),
                *(row[key] for key in ("direction", "format")),
                f"2^{round(math.log2(row['scale']))}" if row["scale"] > 0 else "0",
                *(_percent(row[key]) for key in ("underflow", "saturated", "non_finite", "error")),
            ]
            for row in self.rows
        ]
        return "\n".join([*aligned(table, text_columns=3), "", *self._summary()])

    __repr__ = __str__

    def _summary(self) -> list[str]:
        missing = ", ".join(f"{use['primitive']} at {use['source']}" for use in self.without_rule)
        lines = [f"Primitives without a rule: {missing or 'none'}", f"Measured rescales: {self.measured_rescales}"]
        if self.loose_bounds:
            bounds = (f"{x['layer']} ({x['direction']}; {x['underflow']:.0%} underflow)" for x in self.loose_bounds)
            lines.append(f"Bounds that are too loose: {', '.join(dict.fromkeys(bounds))}")
        if self._ranked:
            firsts = (next(r for r in self._ranked if r["layer"] == name) for name in self.worst_layers[:_WORST_SHOWN])
            lines.append("Worst layers: " + ", ".join(f"{label_of(row)} ({_percent(row['error'])})" for row in firsts))
        if len(self.errors) > 1:
            worst = sorted(self.errors, key=lambda name: (name in self._found.noise, -self.errors[name]))
            lines.append(
                f"Worst results: {', '.join(f'{x} ({_percent(self.errors[x])})' for x in worst[:_WORST_SHOWN])}"
            )
        lines.append(f"Well above their format's usual error: {', '.join(self.flagged_layers) or 'none'}")
        first = "{layer} ({direction}; {primitive} at {source})" if self.first_non_finite else "none"
        lines.append(f"First to go non-finite: {first.format_map(self.first_non_finite or {})}")
        return [*lines, self.verdict, *self._advice()]

    def _advice(self) -> list[str]:
        found = self._found
        lines = [f"No policy can help the {x['dtype']} at {x['source']}: make it float32." for x in found.casts]
        if found.policy is not None:
            lines.append(f"Try: policy=st.{found.policy!r}")
        elif found.is_inaccurate and not found.casts:
            lines.append(
                "No policy was found that mends it. Look for a policy_scope, or run the report with search=True."
            )
        if stacks := {row["layer"] for row in self.rows if row["iteration"] is not None} & set(self.flagged_layers):
            lines.append(f"An override can't name one iteration, so it covers all of {', '.join(sorted(stacks))}.")
        if found.parameters:
            lines.append("Create the state again from the float32 parameters: the stored ones have lost those bits.")
        if unreachable := [layer.name for layer in found.layers if layer.pattern is None]:
            lines.append(f'No override reaches {", ".join(unreachable)}: put it under st.policy_scope("fp32").')
        return lines


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _WORST_SHOWN} more" if len(names) > _WORST_SHOWN else ""
    return ", ".join(names[:_WORST_SHOWN]) + more


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _percent(share: float) -> str:
    if share == 0:
        return "0"
    return "<0.01%" if share < 1e-4 else f"{share:.2%}"
