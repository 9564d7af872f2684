"""Each layer's own quantization error, as rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..core.formats import Format
from .naming import Layer
from .statistics import Comparison

# A layer is flagged past these errors. Ordinary rounding gives under 0.25 in 4 bits, 0.1 in 8, and 0.005 in 16.
_ALARMING_ERROR = {4: 0.6, 8: 0.2, 16: 0.02, 32: 0.02}
_ALARMING_BULK_ERROR = 0.06  # int8 usually has a tenth of this
_FLOAT16_FULL_PRECISION_RANGE = 2.0**26


@dataclasses.dataclass
class Tensor:
    """A quantized tensor (`lhs`, `rhs`, `activation`), or a matmul's `product` against float32's."""

    layer: Layer
    direction: str
    role: str
    format: Format
    comparison: Comparison
    iteration: int | None = None  # in a scanned stack
    is_bounded: bool = False  # whether its scales come from a bound

    @property
    def has_loose_bound(self) -> bool:
        """Whether its bound costs accuracy. Rounding alone is off by at most half a step."""
        return self.is_bounded and self.comparison.overall_error > 2.0 ** -(self.format.grid.mantissa_bits + 1)

    @property
    def is_swamped(self) -> bool:
        """Whether a few outliers leave an int8 operand's other features few steps. They hide that in its product."""
        is_forward_integer = self.format.is_integer_rows and self.direction == "forward"
        return is_forward_integer and self.comparison.bulk_error > _ALARMING_BULK_ERROR

    def to_dict(self) -> dict[str, Any]:
        stats = self.comparison
        return {
            "role": self.role,
            "format": str(self.format),
            "scale": stats.largest_scale,
            "is_bounded": self.is_bounded,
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
    def loose_bounds(self) -> list[dict[str, Any]]:
        place = {key: self.figures[key] for key in ("layer", "direction")}
        return [place | {"underflow": x.to_dict()["underflow"]} for x in self._tensors if x.has_loose_bound]

    @property
    def bits(self) -> int:
        return min(tensor.format.bits for tensor in self._tensors)

    @property
    def is_alarming(self) -> bool:
        has_bad_operand = any(tensor.has_loose_bound or tensor.is_swamped for tensor in self._tensors)
        return has_bad_operand or self.error > _ALARMING_ERROR[self.bits]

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
