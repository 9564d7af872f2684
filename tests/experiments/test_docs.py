"""Runs the examples in the driver's pages."""

import json
import re
from pathlib import Path

import numpy as np
import optax
import pytest

from scaled_training.experiments import load_config, load_params, load_variables
from scaled_training.experiments.config.loading import config_of, load_config_file
from scaled_training.experiments.sweeps import plan_sweep

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "experiments.md").read_text()


def saved_example(heading, folder):
    path = folder / "my_config.py"
    path.write_text(re.search(rf"(?s)## {heading}\n.*?```python\n(.*?)```", PAGE)[1])
    return path


def test_your_own_model(command_line, tiny, digits, tmp_path, no_plots):
    path, workdir = saved_example("Your own model", tmp_path), tmp_path / "run"
    fields = (f"dataset={tiny.dataset}", "batch_size=16", "model_args.width=64", "report=false")
    status, printed, _ = command_line("--config", path, "--workdir", workdir, *(f"--config.{f}" for f in fields))
    assert status == 0
    assert re.search(r"Dense_0/kernel +\| \(64, 64\) +\| float16", printed)
    summary = json.loads((workdir / "summary.json").read_text())
    assert summary["test_accuracy"] > 0.9

    variables = {"params": load_params(workdir), **load_variables(workdir)}
    assert np.all(variables["batch_stats"]["BatchNorm_0"]["var"] < 0.5)  # It starts at 1.
    logits = load_config(path).model(4, 64).apply(variables, digits["x_test"] / 255, train=False)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, digits["y_test"]).mean()
    assert summary["test_loss"] == pytest.approx(float(loss), rel=0.02)


def test_the_sweep(tmp_path):
    module = load_config_file(saved_example("Sweeps", tmp_path))
    assert plan_sweep(module, config_of(module))[3].folder == "policy=fp8,seed=0"


@pytest.mark.parametrize("config", ["default", "shakespeare", "finetune_llama"])
def test_every_field_is_described(config):
    pages = PAGE + (DOCS / "language.md").read_text() * (config != "default")
    described = " ".join(re.findall(r"(?m)^\| (.*?) \|", pages))
    assert [name for name in load_config(config) if f"`{name}`" not in described] == []
