"""PNGs of a run's learning curves and scales, and of a sweep."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from .logs import METRICS, SCALES, read_rows

# Names come from users, and a `$` in one is not mathematics.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "savefig.dpi": 110,
}
_MAX_NAMED_TENSORS = 100
_MAX_LEGEND_RUNS = 10
_MAX_LEGEND_CHARACTERS = 30

Rows = Sequence[Mapping[str, Any]]


def plot_run(workdir: Path) -> None:
    with mpl.rc_context(_STYLE):
        _curves(read_rows(workdir / METRICS)).savefig(workdir / "curves.png")
        if scales := read_rows(workdir / SCALES):
            _scales(scales).savefig(workdir / "scales.png")


def plot_sweep(labels: Sequence[str], runs: Sequence[Rows], results: Rows, path: Path) -> None:
    """Compares runs, given the label, the logged metrics and the row of sweep.csv of each."""
    has_accuracy = any(result.get("test_accuracy") is not None for result in results)
    final = "test_accuracy" if has_accuracy else "test_loss"
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(13, max(3.6, 1 + 0.28 * len(runs))))
        figure.set_layout_engine("constrained", wspace=0.05)
        train, test, last = figure.subplots(1, 3, width_ratios=(1, 1, 0.9))
        for position, (rows, result) in enumerate(zip(runs, results, strict=True)):
            # Runs that agree lie on top of each other, so each has its own dashes and marker too.
            style = {"color": f"C{position}", "linestyle": ("-", "--", "-.", ":")[position % 4]}
            marker = "os^Dv<>"[position % 7]
            train.plot(*_series(rows, "train_loss"), label=labels[position], **style)
            test.plot(*_series(rows, final), marker=marker, markersize=4, **style)
            value = result.get(final)
            if value is None:
                last.text(0.03, position, result["status"], transform=last.get_yaxis_transform(), va="center")
                continue
            last.plot(value, position, marker=marker, color=style["color"], markersize=8)
            note = f"{value:.2%}" if has_accuracy else f"{value:.4g}"
            note += f", {result['state_bytes_per_param']:.3g} bytes/param"
            last.annotate(note, (1, position), xycoords=last.get_yaxis_transform(), va="center", fontsize="small")
        _finish(train, "Training loss", log=True)
        _finish(test, final.replace("_", " ").capitalize(), log=not has_accuracy)
        if len(runs) <= _MAX_LEGEND_RUNS and max(map(len, labels)) <= _MAX_LEGEND_CHARACTERS:
            train.legend(fontsize="small")  # Otherwise the last panel is the key.
        if has_accuracy:
            test.yaxis.set_major_formatter(PercentFormatter(1))
            last.xaxis.set_major_formatter(PercentFormatter(1))
        last.set_title(f"Final {final.replace('_', ' ')}")
        last.set_yticks(range(len(runs)), labels)
        last.set_ylim(len(runs) - 0.5, -0.5)
        last.margins(x=0.15)
        last.locator_params(axis="x", nbins=4)
        last.grid(alpha=0.25)
        figure.savefig(path)


def _curves(rows: Rows) -> Figure:
    names = [name for name in ("loss", "accuracy") if any(f"test_{name}" in r or f"train_{name}" in r for r in rows)]
    figure = Figure(figsize=(5 * len(names), 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for split, color, marker in (("train", "C0", "."), ("test", "C1", "o")):
            steps, values = _series(rows, f"{split}_{name}")
            if steps:
                axes.plot(steps, values, color=color, marker=marker if len(steps) < 50 else "", label=split)
        gaps = [row["step"] for row in rows if None in (row.get(f"train_{name}", 0), row.get(f"test_{name}", 0))]
        if gaps:
            top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(gaps, [1] * len(gaps), "x", color="C3", label="not finite", **top)
        _finish(axes, name.capitalize(), log=name == "loss")
        axes.set_xlim(0, 1.03 * max(rows[-1]["step"], 1))
        axes.legend(loc="upper right" if name == "loss" else "lower right")
    return figure


def _scales(rows: Rows) -> Figure:
    """A heat map for the parameters, and one for the optimizer: lines of whole exponents would hide each other."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for row in rows for name in row["log2_scale"]):
        groups.setdefault(name.partition("/")[0], []).append(name)
    groups = dict(sorted(groups.items(), key=lambda group: group[0] != "params"))
    heights = [1.0 + 0.17 * min(len(names), _MAX_NAMED_TENSORS) for names in groups.values()]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), 1, squeeze=False, height_ratios=heights)[:, 0]
    steps = [row["step"] for row in rows]
    edges = [steps[0] - 1 if steps[0] == 0 else 0, *steps]
    for axes, group in zip(panels, groups, strict=True):
        names = groups[group]
        exponents = np.array([[row["log2_scale"].get(name, math.nan) for row in rows] for name in names], float)
        low, high = int(np.nanmin(exponents)), int(np.nanmax(exponents))
        colors = mpl.colormaps["viridis"].resampled(high - low + 1)
        mesh = axes.pcolormesh(edges, range(len(names) + 1), exponents, cmap=colors, vmin=low - 0.5, vmax=high + 0.5)
        stride = math.ceil(len(names) / _MAX_NAMED_TENSORS)
        labels = [name.partition("/")[2] for name in names[::stride]]
        axes.set_yticks(np.arange(0, len(names), stride) + 0.5, labels, fontsize="small")
        axes.invert_yaxis()
        axes.set(title={"params": "Parameters", "opt_state": "Optimizer state"}.get(group, group), xlabel="Step")
        bar = figure.colorbar(mesh, label="log2(scale)", ticks=MaxNLocator(6, integer=True, min_n_ticks=1), pad=0.01)
        bar.ax.set_box_aspect(6 * axes.get_position().height * figure.get_figheight())
    return figure


def _series(rows: Rows, name: str) -> tuple[list[int], list[float]]:
    """A value that was not finite leaves a gap."""
    rows = [row for row in rows if name in row]
    return [row["step"] for row in rows], [math.nan if row[name] is None else row[name] for row in rows]


def _finish(axes: Axes, title: str, log: bool) -> None:
    axes.set(title=title, xlabel="Step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)
    low, high = axes.dataLim.intervaly
    if log and 0 < 10 * low < high:
        axes.set_yscale("log")
        if high < 1000 * low:  # Powers of ten alone could leave a single label.
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")  # The usual labels are written as mathematics.
        axes.yaxis.set_minor_formatter(NullFormatter())
