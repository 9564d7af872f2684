"""Plots each policy's loss against its bytes of state, from the sweep.csv of `configs/preset_sweep.py`.

python -m scaled_training.experiments.benchmarks.presets WORKDIR/sweep.csv presets.png
"""

import argparse
import collections
import csv
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

import scaled_training as st

_MARKERS = "osD^v<>PXh*p"


def _label(policy: str) -> str:
    if policy == "none":
        return "float32"
    return policy if policy in st.Policy.presets() else "bfloat16 mixed precision"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("image", type=Path)
    paths = parser.parse_args(argv)
    runs = collections.defaultdict(list)
    with paths.table.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if row.get("test_loss"):
                runs[_label(row["policy"])].append((float(row["state_bytes_per_param"]), float(row["test_loss"])))
    if not runs:
        parser.error(f"{paths.table} has no finished run. Give the sweep.csv of configs/preset_sweep.py.")

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for index, (label, results) in enumerate(runs.items()):
        sizes, losses = zip(*results, strict=True)
        mean = statistics.fmean(losses)
        spread = [[mean - min(losses)], [max(losses) - mean]]
        axes.errorbar(sizes[0], mean, spread, fmt=_MARKERS[index % len(_MARKERS)], capsize=3, alpha=0.85, label=label)
    axes.set(xlabel="AdamW state, bytes per parameter", ylabel="Validation loss, nats", xlim=(0, 13))
    axes.set_title("A character model on Tiny Shakespeare. Bars span the seeds.", fontsize=10)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(paths.image, dpi=110)


if __name__ == "__main__":
    main()
