import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from scaled_training.experiments import UserError, load_config, train_and_evaluate
from scaled_training.experiments.cli import command as cli
from scaled_training.experiments.config.loading import load_config_file, override
from scaled_training.experiments.training import finished as finished_runs
from scaled_training.experiments.workdir import plots
from scaled_training.experiments.workdir.buckets import as_path

ROOT = Path(__file__).parents[2]
TINY_CONFIG = Path(__file__).with_name("tiny_config.py")


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Where language runs keep their tokens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power. The processes that tests start and kill do wait."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(scope="session")
def digits():
    """Noisy 8x8 images of four patterns: 96 to train on, and 21 to test, which no batch size here divides."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 140, (4, 8, 8))
    labels = np.arange(117) % 4
    images = (patterns[labels] + rng.integers(0, 116, (117, 8, 8))).astype(np.uint8)
    return {"x_train": images[:96], "y_train": labels[:96], "x_test": images[96:], "y_test": labels[96:]}


class Tiny:
    """Runs tiny_config.py, in this process or another."""

    def __init__(self, dataset):
        self.dataset = dataset

    def config(self, **overrides):
        return load_config(TINY_CONFIG, **{"dataset": self.dataset, **overrides})

    def run(self, workdir, devices=1, **overrides):
        return train_and_evaluate(self.config(**overrides), workdir, devices=jax.devices()[:devices])

    def flags(self, workdir):
        return ["--config", str(TINY_CONFIG), "--workdir", str(workdir), f"--config.dataset={self.dataset}"]

    def start(self, workdir, *flags, log):
        with log.open("w") as output:
            command = [sys.executable, str(ROOT / "main.py"), *self.flags(workdir), *flags]
            return subprocess.Popen(command, stdout=output, stderr=output)

    @staticmethod
    def metrics(workdir):
        """The log, without the one field that depends on the clock."""
        rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
        return [{name: value for name, value in row.items() if name != "examples_per_second"} for row in rows]

    @staticmethod
    def arrays(workdir, step):
        """A checkpoint's arrays, as Orbax alone reads them."""
        path = workdir / "checkpoints" / str(step) / "arrays"
        with ocp.PyTreeCheckpointer() as checkpointer:
            tree = checkpointer.metadata(path).item_metadata.tree
            args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
            return checkpointer.restore(path, restore_args=args)

    @staticmethod
    def contents(workdir):
        return {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file() and path.name != ".lock"}

    def assert_same_run(self, workdir, expected):
        summary = json.loads((expected / "summary.json").read_text())
        assert json.loads((workdir / "summary.json").read_text()) == summary
        assert self.metrics(workdir) == self.metrics(expected)
        got, want = (jax.tree.map(np.ndarray.tobytes, self.arrays(w, summary["steps"])) for w in (workdir, expected))
        assert got == want


@pytest.fixture(scope="session")
def tiny(digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, **digits)
    return Tiny(str(path))


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    """The workdir of an unbroken run. Copy it before changing it."""
    workdir = tmp_path_factory.mktemp("finished")
    tiny.run(workdir)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


class Exporter:
    """Runs exporter.py, on inputs that it puts in the current folder."""

    module = load_config_file(Path(__file__).with_name("exporter.py"))
    task = module.Exporter

    def __init__(self):
        Path("data.txt").write_text("the data")
        Path("base.txt").write_text("the base")

    def run(self, workdir, **overrides):
        config = self.module.get_config()
        override(config, overrides)
        return train_and_evaluate(config, workdir, devices=jax.devices()[:1])

    def predict(self, workdir):
        """The weight that `--predict` uses, or None if there is no result."""
        try:
            config = finished_runs.config_of_run(as_path(workdir), self.module.get_config())
            return int(finished_runs.predict(config, as_path(workdir), ""))
        except UserError as error:
            if "holds no run" not in str(error) and "has not finished" not in str(error):
                raise

    @staticmethod
    def result(workdir):
        """The steps and shards of the result, once all its files are seen to be of that one. None if there is none."""
        if not (workdir / "summary.json").exists():
            return None
        summary, config = (json.loads((workdir / name).read_text()) for name in ("summary.json", "config.json"))
        steps, shards = summary["steps"], summary["shards"]
        assert (2 * config["num_epochs"], config["shards"]) == (steps, shards)
        files = [*(workdir / "model").iterdir(), workdir / "sample.txt"]
        expected = {"weight": steps, "base": "the base", "shards": shards}
        assert [json.loads(path.read_text()) for path in files] == [expected] * (shards + 2)
        return steps, shards


@pytest.fixture(scope="session")
def exporter_class():
    return Exporter


@pytest.fixture
def exporter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Exporter()


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing is a third of a tiny run's cost."""
    monkeypatch.setattr(plots, "plot_run", lambda workdir: None)


@pytest.fixture
def command_line(capsys):
    """Calls the command line in this process, and returns its exit status and what it printed."""

    def call(*argv):
        try:
            cli.main([str(argument) for argument in argv])
            status = 0
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
