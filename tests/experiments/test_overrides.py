"""A run trains with what its config says, however the field is set and however it is read."""

import functools
import json
import sys

import flax.linen as nn
import numpy as np
import optax
import pytest
from ml_collections import ConfigDict

from scaled_training.experiments import UserError, load_config, sweeps
from scaled_training.experiments.config.loading import config_of, load_config_file
from scaled_training.experiments.config.records import describe, record
from scaled_training.experiments.sweeps import running
from scaled_training.experiments.training import train

START = """
import functools
import optax
from ml_collections import config_dict
from scaled_training.configs import default

def build():
    config = default.get_config()
    with config.unlocked():
        config.weight_decay = 0.0
        config.extra = {"factor": 1.0}
        config.clip = config_dict.placeholder(float)
    config.learning_rate = config.get_ref("batch_size").to_float() * 0.001
    extra = config.extra
    config.optimizer = lambda rate: optax.adamw(rate, weight_decay=config.weight_decay * extra.factor)
    return config

def decayed(decay):
    def make(rate):
        return optax.adamw(rate, weight_decay=decay)
    return make

class Decayed:
    def __init__(self, decay):
        self.decay = decay
    def __call__(self, rate):
        return optax.adamw(rate, weight_decay=self.decay)
"""
FRESH, SHARED = "get_config = build\n", "CONFIG = build()\nget_config = lambda: CONFIG\n"


def decay_of(config):
    """With no gradient, AdamW moves a weight of 1 by the rate times the decay."""
    optimizer, weight = config.optimizer(config.learning_rate), np.float32(1)
    return round(-float(optimizer.update(0 * weight, optimizer.init(weight), weight)[0]) / config.learning_rate, 5)


@pytest.fixture
def runs(tmp_path, monkeypatch, command_line):
    """Calls the command line, and returns the learning rate, the decay and the recorded config of each run."""
    monkeypatch.setattr("sys.path", sys.path.copy())
    monkeypatch.setattr(running, "write_comparison", lambda *_: None)
    monkeypatch.setattr("jax.clear_caches", lambda: None)

    def call(source, *flags):
        seen = []
        for module in (train, running):
            monkeypatch.setattr(
                module, "train_and_evaluate", lambda c, _: seen.append((c.learning_rate, decay_of(c), record(c)))
            )
        (tmp_path / "mine.py").write_text(START + source)
        status, _, error = command_line("--config", tmp_path / "mine.py", "--workdir", tmp_path / "runs", *flags)
        assert status == 0, error
        return seen

    return call


@pytest.mark.parametrize("style", [FRESH, SHARED])
def test_functions_and_references_see_a_flag(runs, tmp_path, style):
    flags = {"weight_decay": 0.25, "extra.factor": 2, "batch_size": 16, "clip": 0.5}
    ((rate, decay, recorded),) = runs(style, *(f"--config.{name}={value}" for name, value in flags.items()))
    assert (rate, decay, recorded["learning_rate"], recorded["clip"]) == (0.016, 0.5, 0.016, 0.5)
    first, second = load_config(tmp_path / "mine.py", **flags), load_config(tmp_path / "mine.py")
    assert [(config.learning_rate, decay_of(config)) for config in (first, second)] == [(0.016, 0.5), (0.128, 0)]


@pytest.mark.parametrize("style", [FRESH, SHARED])
def test_each_run_of_a_sweep_sees_its_own_fields_alone(runs, style):
    body = "add(weight_decay=0.5); add(learning_rate=1.0); add(batch_size=32, **{'extra.factor': 3.0}); add(seed=1)"
    seen = runs(f"{style}def sweep(add):\n {body}", "--config.num_epochs=1")
    assert [run[:2] for run in seen] == [(0.128, 0.5), (1, 0), (0.032, 0), (0.128, 0)]
    assert [(run[2]["extra"]["factor"], run[2]["num_epochs"]) for run in seen] == [(1, 1), (1, 1), (3, 1), (1, 1)]


def test_a_config_that_another_module_holds_is_not_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "holds_a_config.py").write_text(START + SHARED)
    (tmp_path / "mine.py").write_text("from holds_a_config import get_config")
    first, second = load_config(tmp_path / "mine.py", batch_size=16), load_config(tmp_path / "mine.py")
    assert (first.learning_rate, second.learning_rate) == (0.016, 0.128)


@pytest.mark.parametrize(
    "body",
    [
        "for wd in (0., .1): add(optimizer=lambda lr, wd=wd: optax.adamw(lr, weight_decay=wd))",
        "for wd in (0., .1): add(optimizer=lambda lr: optax.adamw(lr, weight_decay=wd))",
        "for kw in ({'weight_decay': 0.}, {'weight_decay': .1}): add(optimizer=lambda lr: optax.adamw(lr, **kw))",
        "for wd in (0., .1): add(optimizer=decayed(wd))",
        "for wd in (0., .1): add(optimizer=Decayed(wd))",
        "for wd in (0., .1): add(optimizer=Decayed(wd).__call__)",
        "for wd in (0., .1): add(optimizer=functools.partial(optax.adamw, weight_decay=wd))",
        "add(optimizer=lambda lr: optax.adam(lr)); add(optimizer=lambda lr: optax.adamw(lr, weight_decay=.1))",
    ],
)
def test_a_sweep_over_functions(runs, body):
    assert [run[1] for run in runs(f"{FRESH}def sweep(add):\n {body}")] == [0, 0.1]


def plan(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"{START}{FRESH}def sweep(add):\n {body}")
    module = load_config_file(tmp_path / "mine.py")
    return sweeps.plan_sweep(module, config_of(module))


def test_a_longer_loop_keeps_its_folders_and_their_configs(tmp_path):
    def runs_of(decays):
        found = {}
        for run in plan(tmp_path, f"for wd in {decays}: add(optimizer=lambda lr, wd=wd: optax.adamw(lr, 0.9, wd))"):
            with run.config() as config:
                found[run.folder] = record(config)
        return found

    short, long = runs_of((0.1,)), runs_of((0.2, 0.1))
    assert [long[folder]["optimizer"] for folder in short] == ["lambda(wd=0.1): optax.adamw(lr, 0.9, wd)"]
    assert all(long[folder] == config for folder, config in short.items())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("global wd\n for wd in (0., .1): add(optimizer=lambda lr: optax.adamw(lr, wd))", "changes after adding"),
        ("for _ in range(2): add(optimizer=decayed(.1))", "twice"),
    ],
)
def test_runs_that_would_be_the_same_are_refused(tmp_path, body, message):
    with pytest.raises(UserError, match=message):
        plan(tmp_path, body)


def test_classes_from_one_factory_are_told_apart():
    def factory(width, default_depth):
        class Net(nn.Module):
            depth: int = default_depth

            @nn.compact
            def __call__(self, x):
                return nn.Dense(width)(x)

        return Net

    assert len({describe(factory(*sizes)) for sizes in [(8, 1), (8, 1), (8, 2), (16, 1)]}) == 3


def test_a_recorded_function_shows_its_numbers_and_not_its_caches():
    def factory(decay, calls):
        return lambda rate: calls.append(rate) or optax.adamw(rate, weight_decay=decay)

    assert record(factory(0.1, [])) == record(factory(0.1, [0.5])) != record(factory(0.2, []))
    assert record(ConfigDict({"a": optax.adam, "b": functools.partial(optax.sgd, momentum=0.5)})) == {
        "a": "adam",
        "b": "sgd(momentum=0.5)",
    }


def test_an_older_config_json_gains_the_fields_that_it_lacks(tiny, copy):
    saved = json.loads((copy / "config.json").read_text())
    for name in ("image_size", "label_column", "validation_fraction"):
        del saved[name]
    (copy / "config.json").write_text(json.dumps(saved))
    assert tiny.run(copy)["steps"] == 24
    with pytest.raises(UserError, match="image_size: 0 there, 4 now"):
        tiny.run(copy, image_size=4)
