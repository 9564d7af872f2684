"""Draws each contender's modelled time and memory, over mixed precision's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..contenders import MIXED_PRECISION

_PANELS = {"time": "Step time, modelled", "memory": "Step memory: state and temporaries"}


def draw(card_name: str, results: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """`results` has the rows of `measure.compare` for each model. A contender that failed gets no bar."""
    rows = {(model, row["contender"]): row for model in results for row in results[model]}
    contenders = list(dict.fromkeys(name for _, name in rows if name != MIXED_PRECISION))
    figure = Figure(figsize=(10, 5), layout="constrained")
    places = np.arange(len(results))
    width = 0.84 / max(len(contenders), 1)
    for axes, (key, title) in zip(figure.subplots(2, sharex=True), _PANELS.items(), strict=True):
        for index, name in enumerate(contenders):
            ratios = [rows[model, name].get(key, np.nan) for model in results]
            offset = (index - (len(contenders) - 1) / 2) * width
            axes.bar_label(axes.bar(places + offset, ratios, width, label=name), fmt="%.2f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.7, zorder=0)
        axes.set_xticks(places, list(results))
        axes.set_title(title, loc="left", fontsize=10)
        axes.margins(x=0.01, y=0.12)
    figure.suptitle(f"Compiled for an {card_name}. Mixed precision is 1, and lower is better.", fontsize=11)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure
