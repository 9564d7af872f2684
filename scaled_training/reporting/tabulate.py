"""`Report`: the collected statistics as rows, a summary, text and plain data."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.formats import Format
from ..core.policy import Policy
from .naming import Layer
from .statistics import Comparison
from .text import aligned

# A layer is flagged past these errors. Ordinary rounding gives under 0.1 in 8 bits, and under 0.005 in 16.
_ALARMING_ERROR = {8: 0.2, 16: 0.02, 32: 0.02}
_FLOAT16_FULL_PRECISION_RANGE = 2.0**26
_WORST_SHOWN = 3


@dataclasses.dataclass
class Tensor:
    """A rounded tensor (`lhs`, `rhs`, `activation`), or a matmul's `product` against float32's."""

    layer: Layer
    direction: str
    role: str
    format: Format
    comparison: Comparison

    def to_dict(self) -> dict[str, Any]:
        stats = self.comparison
        return {
            "role": self.role,
            "format": str(self.format),
            "scale": stats.largest_scale,
            "largest": stats.largest,
            "typical": stats.typical,
            "smallest": min(stats.smallest, stats.largest),
            "format_largest": self.format.largest * stats.largest_scale,
            "format_smallest": self.format.smallest * stats.smallest_scale,
            "underflow": stats.share(stats.underflowed),
            "saturated": stats.share(stats.saturated),
            "non_finite": stats.share(stats.non_finite),
            "error": stats.error,
        }


def _row(tensors: Sequence[Tensor]) -> dict[str, Any]:
    entries = [tensor.to_dict() for tensor in tensors]
    rounded = [entry for entry in entries if entry["role"] != "product"]
    products = [entry for entry in entries if entry["role"] == "product"]
    operands = [entry for entry in rounded if entry["role"] != "activation"]
    return {
        "layer": tensors[0].layer.name,
        "direction": tensors[0].direction,
        "format": " ".join(sorted({entry["format"] for entry in operands or rounded})),
        "scale": max(rounded, key=lambda entry: entry["error"])["scale"],
        **{key: max(entry[key] for entry in rounded) for key in ("underflow", "saturated")},
        "non_finite": max(entry["non_finite"] for entry in entries),
        # An operand may lose its smallest entries without harm, so a matmul is judged by its product.
        "error": max(entry["error"] for entry in products or rounded),
        "tensors": entries,
    }


class Report:
    """What `st.report` found. `str()` of it is a table and a summary.

    Attributes:
      rows: a dict for each layer and direction, in the order that they ran.
      worst_layers: layer names, from the largest rounding error down.
      flagged_layers: those whose error is well above their format's usual one.
      first_non_finite: the `layer`, `direction`, `primitive` and `source` of the first NaN or infinity, or None.
      suggested_overrides: what to give `Policy.override`: for the flagged layers, or else, if all is finite,
        the worst one.
      without_rule: the `primitive`, `source` and `count` of each use that ran in float32 for lack of a rule.
      measured_rescales: the places in the program where a maximum is measured to choose a scale.
    """

    def __init__(
        self,
        policy: Policy,
        tensors: Sequence[Tensor],
        without_rule: Mapping[tuple[str, str], int],
        measured_rescales: int,
        first_non_finite: dict[str, str] | None,
    ) -> None:
        groups: dict[tuple[Layer, str], list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault((tensor.layer, tensor.direction), []).append(tensor)
        self.policy = policy
        self.rows = [_row(group) for group in groups.values()]
        self.without_rule = [{"primitive": p, "source": line, "count": n} for (p, line), n in without_rule.items()]
        self.measured_rescales = measured_rescales
        self.first_non_finite = first_non_finite

        ranked = sorted(zip(self.rows, groups.values(), strict=True), key=lambda pair: -pair[0]["error"])
        ranked = [(row, group) for row, group in ranked if row["error"] > 0]
        flagged = [(row, group) for row, group in ranked if row["error"] > _ALARMING_ERROR[_fewest_bits(group)]]
        self.worst_layers = list(dict.fromkeys(row["layer"] for row, _ in ranked))
        self.flagged_layers = list(dict.fromkeys(row["layer"] for row, _ in flagged))
        self._unreachable = list(dict.fromkeys(row["layer"] for row, group in flagged if not group[0].layer.pattern))
        self.suggested_overrides: dict[str, str] = {}
        # Scaled data can't overflow, so a mild rounding error is not what made a value non-finite.
        worst = [] if first_non_finite else [pair for pair in ranked if pair[1][0].layer.pattern][:1]
        for _, group in flagged or worst:
            pattern = group[0].layer.pattern
            if pattern is not None and self.suggested_overrides.get(pattern) != "fp32":
                self.suggested_overrides[pattern] = _next_policy(group)

    @property
    def suggested_policy(self) -> Policy:
        """The report's policy, with the suggested overrides."""
        return self.policy.override(self.suggested_overrides)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain data that `json` can write."""
        fields = [
            "rows",
            "worst_layers",
            "flagged_layers",
            "first_non_finite",
            "suggested_overrides",
            "without_rule",
            "measured_rescales",
        ]
        return {"policy": repr(self.policy), **{field: getattr(self, field) for field in fields}}

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each tensor's range against its format's limits, to a PNG or another image file."""
        from .draw import draw_ranges  # matplotlib is slow to import

        draw_ranges(self.rows, path)

    def __str__(self) -> str:
        header = ["layer", "direction", "format", "scale", "underflow", "saturated", "non-finite", "error"]
        table = [header] + [
            [
                *(row[key] for key in ("layer", "direction", "format")),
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
        if self.worst_layers:
            errors = {name: max(r["error"] for r in self.rows if r["layer"] == name) for name in self.worst_layers}
            worst = (f"{name} ({_percent(errors[name])})" for name in self.worst_layers[:_WORST_SHOWN])
            lines.append(f"Worst layers: {', '.join(worst)}")
        lines.append(f"Well above their format's usual error: {', '.join(self.flagged_layers) or 'none'}")
        first = "{layer} ({direction}; {primitive} at {source})" if self.first_non_finite else "none"
        lines.append(f"First to go non-finite: {first.format_map(self.first_non_finite or {})}")
        if self.suggested_overrides:
            lead = "Try" if self.flagged_layers else "If accuracy falls short, try"
            lines.append(f"{lead}: policy=st.{self.suggested_policy!r}")
        if self._unreachable:
            lines.append(f'No override reaches {", ".join(self._unreachable)}: put it under st.policy_scope("fp32").')
        return lines


def _fewest_bits(tensors: Sequence[Tensor]) -> int:
    return min(tensor.format.bits for tensor in tensors)


def _next_policy(tensors: Sequence[Tensor]) -> str:
    """float16 if it is an improvement and has the range; otherwise float32."""
    fits = all(t.comparison.largest <= t.comparison.typical * _FLOAT16_FULL_PRECISION_RANGE for t in tensors)
    return "fp16" if fits and _fewest_bits(tensors) == 8 else "fp32"


def _percent(share: float) -> str:
    return "0" if share == 0 else "<0.01%" if share < 1e-4 else f"{share:.2%}"
