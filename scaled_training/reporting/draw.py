"""Plots each tensor's range of magnitudes against what its format can hold under its scale."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from .rows import label_of

_MOST_TENSORS = 150  # past this the labels can't be read, so the ones with the largest error are drawn
_LIMITS, _VALUES, _LOST = "#d9dde3", "#2563a8", "#c8372d"


def draw_ranges(rows: Sequence[dict[str, Any]], path: str | os.PathLike[str]) -> None:
    tensors = [
        (f"{label_of(row)}  {row['direction']} {tensor['role']}  {tensor['format']}", tensor)
        for row in rows
        for tensor in row["tensors"]
        if tensor["role"] != "product" and min(tensor["largest"], tensor["format_smallest"]) > 0
    ]
    worst = sorted(range(len(tensors)), key=lambda index: -tensors[index][1]["error"])[:_MOST_TENSORS]
    shown = [tensors[index] for index in sorted(worst)]

    figure = Figure(figsize=(10, 1.6 + 0.19 * len(shown)), layout="constrained")
    axes = figure.subplots()
    lines = range(len(shown))
    low, high, smallest, typical, largest = (
        [math.log2(tensor[key]) for _, tensor in shown]
        for key in ("format_smallest", "format_largest", "smallest", "typical", "largest")
    )
    axes.hlines(lines, low, high, color=_LIMITS, linewidth=9, label="what the format holds")
    axes.hlines(lines, smallest, largest, color=_VALUES, linewidth=2, label="non-zero magnitudes")
    lost = [line for line in lines if smallest[line] < low[line]]
    ends = [smallest[line] for line in lost], [min(low[line], largest[line]) for line in lost]
    axes.hlines(lost, *ends, color=_LOST, linewidth=2, label="below the format")
    axes.plot(typical, lines, "o", color="black", markersize=3.5, label="geometric mean")
    if shown:  # float32's limits would leave no room for the values
        axes.set_xlim(min(smallest) - 4, max(largest) + 8)
    axes.set_yticks(lines, [label for label, _ in shown], fontsize=7, parse_math=False)
    axes.set_ylim(len(shown), -1)
    axes.set_xlabel("log2 of magnitude")
    axes.grid(axis="x", alpha=0.25)
    part = f" (the {len(shown)} of {len(tensors)} with the largest error)" if len(shown) < len(tensors) else ""
    axes.set_title(f"Each tensor's range against its format{part}", fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
