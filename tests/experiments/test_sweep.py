import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from scaled_training.experiments.config.loading import config_of, load_config_file
from scaled_training.experiments.sweeps import comparison, plan_sweep
from scaled_training.experiments.tasks.image.task import ImageTask

pytestmark = pytest.mark.usefixtures("no_plots")

SOURCE = """
import runpy

tiny = runpy.run_path({tiny!r})

def get_config():
    config = tiny["get_config"]()
    config.dataset = {dataset!r}
    config.policy = "none"
    config.num_epochs = 1
    with config.unlocked():
        config.note = ""
    return config

def broken_optimizer(learning_rate):
    raise RuntimeError("out of ideas")

def sweep(add):
    {body}
"""


@pytest.fixture
def no_sweep_plot(monkeypatch):
    monkeypatch.setattr(comparison, "plot_sweep", lambda *arguments: arguments[-1].touch())


@pytest.fixture
def sweep(tiny, tmp_path, command_line):
    def run(body, *flags):
        source = SOURCE.format(tiny=str(Path(__file__).with_name("tiny_config.py")), dataset=tiny.dataset, body=body)
        (tmp_path / "my_sweep.py").write_text(source)
        return command_line("--config", tmp_path / "my_sweep.py", "--workdir", tmp_path / "runs", *flags)

    return run


def table(tmp_path):
    with (tmp_path / "runs" / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_failed_and_a_diverged_run_do_not_stop_the_rest(sweep, tmp_path):
    note = r"=1+1 ../../$\oops$"
    body = f"add(optimizer=broken_optimizer); add(learning_rate=1e30); add(note={note!r})"

    assert sweep(body, "--run-index", 1)[0] == 0
    assert [row["status"] for row in table(tmp_path)] == ["pending", "diverged", "pending"]

    status, printed, error = sweep(body)
    assert status == 1
    assert "optimizer=broken_optimizer" in error
    assert "has already diverged" in printed
    assert [line.split()[0] for line in printed.splitlines()[-6:-2]] == ["index", "0", "1", "2"]
    failed, diverged, good = table(tmp_path)
    assert (failed["status"], failed["error"]) == ("failed", "RuntimeError: out of ideas")
    assert (diverged["status"], diverged["learning_rate"], diverged["test_loss"]) == ("diverged", "1e+30", "")
    assert (good["status"], good["learning_rate"], good["note"]) == ("finished", "0.03", f"'{note}")
    folder = tmp_path / "runs" / good["run"]
    assert folder.resolve().parent == tmp_path.resolve() / "runs"
    assert float(good["test_loss"]) == json.loads((folder / "summary.json").read_text())["test_loss"]
    with Image.open(tmp_path / "runs" / "sweep.png") as image:
        assert image.format == "PNG"

    # Reordered, it trains nothing again. With another base config, it would mix old results with new.
    reordered = f"add(note={note!r}); add(learning_rate=1e30)"
    status, printed, _ = sweep(reordered)
    assert (status, printed.count("has already"), table(tmp_path)[0]["test_loss"]) == (0, 2, good["test_loss"])
    status, _, error = sweep(reordered, "--config.seed=1")
    assert status == 2
    assert "seed: 0 there, 1 now" in error


def test_a_refused_or_failed_rerun_costs_no_results(sweep, digits, tmp_path, no_sweep_plot, monkeypatch):
    body, longer = "add(seed=1)", "--config.num_epochs=2"
    assert sweep(body, longer)[0] == 0
    results = table(tmp_path)
    np.savez(tmp_path / "other.npz", **digits | {"y_train": digits["y_train"][::-1]})
    assert sweep(body, longer, f"--config.dataset={tmp_path / 'other.npz'}")[0] == sweep(body)[0] == 2
    assert table(tmp_path) == results
    (tmp_path / "other.npz").write_text("broken")
    assert sweep(body, longer, f"--config.dataset={tmp_path / 'other.npz'}")[0] == 2
    with monkeypatch.context() as patch:
        patch.setattr(ImageTask, "init", lambda *_: 1 / 0)
        assert sweep(body, "--config.num_epochs=3")[0] == 1
    assert table(tmp_path)[0]["status"] == "failed"
    assert sweep(body, longer)[0] == 0
    assert table(tmp_path) == results
    assert not list(tmp_path.glob("runs/*/error.txt"))


def test_a_sweep_mixes_no_data_and_overwrites_no_table_of_the_users(sweep, digits, tmp_path, no_sweep_plot):
    flag = f"--config.dataset={tmp_path / 'own.npz'}"
    np.savez(tmp_path / "own.npz", **digits)
    assert sweep("add(seed=1)", flag)[0] == 0
    np.savez(tmp_path / "own.npz", **digits | {"y_train": digits["y_train"][::-1]})
    for flags in ([], ["--run-index=0"]):
        status, _, error = sweep("add(seed=2); add(seed=1)", flag, *flags)
        assert (status, "whose data changed" in error, "own.npz" in error) == (2, True, True)
    np.savez(tmp_path / "own.npz", **digits)
    (tmp_path / "runs" / "sweep.csv").write_text("index,run,my notes")
    status, _, error = sweep("add(seed=2); add(seed=1)", flag)
    assert (status, "sweep.csv has changed" in error) == (2, True)
    assert not (tmp_path / "runs" / "seed=2").exists()


def test_a_run_stays_in_the_folder_that_format_1_gave_it(sweep, finished, tiny, tmp_path, no_sweep_plot):
    body = "add(optimizer=lambda lr, wd=0.1: None)"
    folder = shutil.copytree(finished, tmp_path / "runs" / "optimizer=add_optimizer=lambda_lr,_wd=0.1_None_-8e0e3e2d")
    changes = {"optimizer": body, "policy": "none", "num_epochs": 1, "note": ""}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    (folder.parent / "sweep.csv").write_text("index,run,optimizer")
    (folder / "error.txt").write_text("of an earlier try")
    status, printed, _ = sweep(body)
    assert (status, table(tmp_path)[0]["run"]) == (0, folder.name)
    assert ("has already finished" in printed, (folder / "error.txt").exists()) == (True, False)


@pytest.mark.parametrize(
    ("body", "flags", "expected"),
    [
        ("add(seed=1); add(sede=2)", [], "line 19: The config has no field sede. Did you mean seed?"),
        ("add(seed=1); add(seed='two')", [], "seed must be of type int"),
        ("add(seed=1); add(policy='fp4')", [], "Unknown policy"),
        ("add(seed=1); add(batch_size=17)", [], "does not divide"),
        ("add(seed=1); add(dataset='nowhere')", [], "nowhere is not a file"),
        ("add(learning_rate=1); add(learning_rate=1.0)", [], "twice"),
        ("add(seed=1); add(); add(seed=0, momentum=0.9)", [], "twice, as (base) and (seed=0, momentum=0.9)"),
        ("add(seed=1)", ["--config.seed=2"], "--config.seed would be ignored"),
        ("add(seed=1)", ["--run-index=1"], "Use 0 to 0"),
        ("add(seed=1)", ["--run-index=-1"], "Use 0 to 0"),
        ("pass", [], "adds no run"),
    ],
)
def test_every_run_is_checked_before_the_first(sweep, tmp_path, body, flags, expected):
    status, _, error = sweep(body, *flags)
    assert status == 2
    assert expected in error
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("name", "first"), [("precision", "policy=none"), ("learning_rate", "learning_rate=0.003")])
def test_the_shipped_sweeps(name, first):
    module = load_config_file(f"{name}_sweep")
    folders = [run.folder for run in plan_sweep(module, config_of(module))]
    assert (folders[0], len(set(folders))) == (first, 5)
