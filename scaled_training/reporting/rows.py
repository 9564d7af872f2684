"""Each layer's own rounding, as rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..core.formats import Format
from .naming import Layer
from .statistics import Comparison

# A layer is flagged past these errors. Ordinary rounding gives under 0.25 in 4 bits, 0.1 in 8, and 0.005 in 16.
_ALARMING_ERROR = {4: 0.6, 8: 0.2, 16: 0.02, 32: 0.02}
_FLOAT16_FULL_PRECISION_RANGE = 2.0**26


@dataclasses.dataclass
class Tensor:
    """A rounded tensor (`lhs`, `rhs`, `activation`), or a matmul's `product` against float32's."""

    layer: Layer
    direction: str
    role: str
    format: Format
    comparison: Comparison
    iteration: int | None = None  # in a scanned stack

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
            "format_smallest": self.format.smallest * min(stats.smallest_scale, stats.largest_scale),
            "underflow": stats.share(stats.underflowed),
            "saturated": stats.share(stats.saturated),
            "non_finite": stats.share(stats.non_finite),
            "error": stats.error,
        }


class Row:
    """The tensors of one layer, direction and iteration."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.layer, self._tensors = tensors[0].layer, tensors
        entries = [tensor.to_dict() for tensor in tensors]
        rounded = [entry for entry in entries if entry["role"] != "product"] or entries
        products = [entry for entry in entries if entry["role"] == "product"]
        operands = [entry for entry in rounded if entry["role"] != "activation"]
        # An operand may lose its smallest entries without harm, so a matmul is judged by its product.
        self.error = max(entry["error"] for entry in products or rounded)
        self.figures = {
            "layer": self.layer.name,
            "iteration": tensors[0].iteration,
            "direction": tensors[0].direction,
            "format": " ".join(sorted({entry["format"] for entry in operands or rounded})),
            "scale": max(rounded, key=lambda entry: entry["error"])["scale"],
            **{key: max(entry[key] for entry in rounded) for key in ("underflow", "saturated")},
            "non_finite": max(entry["non_finite"] for entry in entries),
            "error": self.error,
            "tensors": entries,
        }

    @property
    def bits(self) -> int:
        return min(tensor.format.bits for tensor in self._tensors)

    @property
    def is_alarming(self) -> bool:
        return self.error > _ALARMING_ERROR[self.bits]

    @property
    def fits_float16(self) -> bool:
        stats = (tensor.comparison for tensor in self._tensors)
        return all(each.largest <= each.typical * _FLOAT16_FULL_PRECISION_RANGE for each in stats)


def rows_of(tensors: Sequence[Tensor]) -> list[Row]:
    groups: dict[tuple[Layer, str, int | None], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.layer, tensor.direction, tensor.iteration), []).append(tensor)
    return [Row(group) for group in groups.values()]


def label_of(row: dict[str, Any]) -> str:
    return row["layer"] if row["iteration"] is None else f"{row['layer']}[{row['iteration']}]"
