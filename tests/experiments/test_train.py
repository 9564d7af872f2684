import json
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import scaled_training as st
from scaled_training.experiments import Aux, Diverged, Task, UserError, load_params, load_variables
from scaled_training.experiments.tasks import registry
from scaled_training.experiments.training.loop import Loop
from scaled_training.experiments.training.reports import Reports


def test_the_workdir_of_a_finished_run(tiny, finished):
    summary = json.loads((finished / "summary.json").read_text())
    expected = {"status": "finished", "policy": "fp16", "dataset": tiny.dataset, "steps": 24, "skipped_steps": 0}
    assert summary.items() >= expected.items()
    assert summary["test_accuracy"] > 0.9
    params = 64 * 32 + 32 + 32 * 4 + 4
    assert summary["num_params"] == params
    assert summary["state_bytes_per_param"] == pytest.approx(4 + 4 * 36 / params, abs=0.03)  # 36 float32 biases
    assert json.loads((finished / "config.json").read_text())["model"] == "Tiny"
    rows = tiny.metrics(finished)
    assert [row["step"] for row in rows] == [4, 6, 8, 12, 16, 18, 20, 24]
    assert [row["step"] for row in rows if "test_loss" in row] == [6, 12, 18, 24]
    assert rows[-1]["test_loss"] == summary["test_loss"]
    for name in ("curves.png", "scales.png"):
        with Image.open(finished / name) as image:
            assert len(image.getcolors(2**24)) > 50


def test_tensorboard_reads_the_events_back(tiny, finished):
    events = EventAccumulator(str(finished)).Reload()
    for name in ("train_loss", "train_accuracy", "test_loss", "test_accuracy", "skipped_steps"):
        expected = {row["step"]: row[name] for row in tiny.metrics(finished) if name in row}
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(expected)
    assert all(event.value > 0 for event in events.Scalars("examples_per_second"))
    scales = {name: parts["scale"] for name, parts in tiny.arrays(finished, 24).items() if "scale" in parts}
    assert len(scales) == 8
    assert {name: 2 ** events.Scalars(f"log2_scale/{name}")[-1].value for name in scales} == scales


class Regression(Task):
    """A user's own task, simple enough to train by hand."""

    total_steps, eval_every_steps, data_fingerprint = 6, 6, "fixed"
    x = np.random.default_rng(0).normal(size=(6, 16, 3)).astype(np.float32)

    def init(self, key):
        params = {"w": jnp.zeros(3)}
        type(self).initial = weakref.ref(params["w"])
        return params, None

    def optimizer(self):
        return optax.sgd(self.config.learning_rate)

    def train_batch(self, step):
        return {"x": self.x[step]}

    def loss(self, params, variables, batch, key):
        return self.evaluate(params, variables, batch)["loss"].mean(), Aux({})

    def eval_batches(self, batch_size):
        return ({"x": self.x[0, :13][start : start + batch_size]} for start in range(0, 13, batch_size))

    def evaluate(self, params, variables, batch):
        return {"loss": (batch["x"] @ params["w"] - batch["x"].sum(axis=1)) ** 2}


@pytest.mark.parametrize(
    ("policy", "accumulation_steps", "tolerance"), [("none", 1, 1e-5), ("fp32", 4, 1e-5), ("fp16", 2, 1e-2)]
)
def test_the_loop_equals_sgd_by_hand(tiny, tmp_path, no_plots, policy, accumulation_steps, tolerance):
    summary = tiny.run(tmp_path, task=Regression, policy=policy, accumulation_steps=accumulation_steps)
    w, losses = np.zeros(3), []
    for x in Regression.x:
        losses.append(np.mean((x @ (w - 1)) ** 2))
        w -= 0.03 * 2 * x.T @ (x @ (w - 1)) / 16
    np.testing.assert_allclose(load_params(tmp_path)["w"], w, rtol=tolerance)
    assert summary["test_loss"] == pytest.approx(np.mean((Regression.x[0, :13] @ (w - 1)) ** 2), rel=tolerance)
    logged = [row["train_loss"] for row in tiny.metrics(tmp_path)]
    assert logged == pytest.approx([np.mean(losses[:4]), np.mean(losses[4:])], rel=tolerance)


def test_the_optimizers_state_is_freed_before_the_last_report(tiny, tmp_path, no_plots, monkeypatch):
    run, moments, alive = Loop.run, [], {}

    def watched(loop, folder):
        finite = run(loop, folder)
        moments.extend(map(weakref.ref, jax.tree.leaves(loop.state.train.opt_state)))
        return finite

    monkeypatch.setattr(Loop, "run", watched)
    monkeypatch.setattr(Reports, "write", lambda _, name, *__: alive.update({name: [x() is not None for x in moments]}))
    tiny.run(tmp_path, num_epochs=1)
    assert alive["end"] == [False] * len(moments) != []


def test_neither_float32_parameters_nor_an_old_state_stay_alive(tiny, tmp_path, no_plots, monkeypatch):
    run, seen = Loop.run, []

    def watched(loop, folder):
        first = loop.state.train.params["w"].data
        seen.append(Regression.initial() is None)
        finite = run(loop, folder)
        seen.append(first.is_deleted())
        return finite

    monkeypatch.setattr(Loop, "run", watched)
    tiny.run(tmp_path, task=Regression)
    assert seen == [True, True]


class Poisoned(Regression):
    """Its batches are NaN at step 1 alone, and from step 10 on."""

    total_steps = 100

    def train_batch(self, step):
        return {"x": self.x[step % 6] * (np.nan if step == 1 or step >= 10 else 1)}


def test_a_run_that_stays_nonfinite_stops_with_a_report(tiny, tmp_path, capsys):
    for _ in range(2):  # The second time, from its summary.
        with pytest.raises(Diverged, match=r"(?s)stopped at step 20.*diverged\.txt"):
            tiny.run(tmp_path, task=Poisoned, max_nonfinite_steps=10, report=True)
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (summary["status"], summary["skipped_steps"], summary["test_loss"]) == ("diverged", 11, None)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["9"]
    assert tiny.metrics(tmp_path)[-1] == {"step": 20, "train_loss": None, "skipped_steps": 11}
    assert "See report/diverged.txt" in capsys.readouterr().out
    reports = {path.name for path in (tmp_path / "report").iterdir()}
    assert reports == {f"{when}.{kind}" for when in ("start", "diverged") for kind in ("txt", "json", "png")}


def test_reports_at_the_start_and_end_do_not_change_the_run(tiny, finished, tmp_path, no_plots, capsys):
    tiny.run(tmp_path, report=True)
    before_training = capsys.readouterr().out.partition("step 6:")[0].splitlines()
    assert before_training[-1].startswith("Verdict: accurate")
    tiny.assert_same_run(tmp_path, finished)
    start, end = ((tmp_path / "report" / f"{when}.txt").read_text() for when in ("start", "end"))
    assert "Dense_1" in start
    assert before_training[-1] in start
    assert start != end
    assert not (finished / "report").exists()


class Greedy(Regression):
    """Asks for more memory than any machine can address, at the point that `dataset` names."""

    def __init__(self, config):
        super().__init__(config)
        self.data = np.empty(2**60 if config.dataset == "data" else 0, np.uint8)

    def loss(self, params, variables, batch, key):
        if self.config.dataset == "crash":
            raise RuntimeError("a fault in the task")
        wide = jnp.sort(jnp.sin(batch["x"][0, 0] * jnp.arange(2.0**24)[:, None] + jnp.arange(2.0**24)), axis=1)
        return params["w"].sum() * wide.sum(), Aux({})


@pytest.mark.parametrize(
    ("where", "status", "message"),
    [
        ("data", 2, "Use a part of the data"),
        ("step", 2, "raise accumulation_steps"),
        ("crash", 3, "Traceback"),
    ],
)
def test_running_out_of_memory_or_crashing_is_not_diverging(
    command_line, tiny, tmp_path, monkeypatch, where, status, message
):
    monkeypatch.setitem(registry.TASKS, "image", (__name__, "Greedy"))
    result = command_line(*tiny.flags(tmp_path), f"--config.dataset={where}", "--config.policy=none")
    assert result[0] == status
    assert message in result[2]
    assert ("Ran out of memory" in result[2]) == (status == 2) != ("Traceback" in result[2])
    assert not (tmp_path / "summary.json").exists()


class NormedNNX(nnx.Module):
    def __init__(self, num_classes, image_shape, width, rngs):
        self.norm = nnx.BatchNorm(int(np.prod(image_shape)), momentum=0.5, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(64, width, rngs=rngs), nnx.Linear(width, num_classes, rngs=rngs)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.relu(self.layers[0](self.norm(x.reshape(len(x), -1))))))


def test_an_nnx_model_with_batch_statistics(tiny, digits, tmp_path, no_plots):
    tiny.run(tmp_path, model=NormedNNX, num_epochs=1)
    summary = tiny.run(tmp_path, model=NormedNNX, num_epochs=2)
    variables = load_variables(tmp_path)
    np.testing.assert_allclose(variables["norm"]["mean"], digits["x_train"].mean(axis=0).ravel() / 255, atol=0.1)
    model = NormedNNX(4, (8, 8, 1), 32, nnx.Rngs(1))
    nnx.update(model, load_params(tmp_path), variables)
    model.eval()
    losses = optax.softmax_cross_entropy_with_integer_labels(model(digits["x_test"] / 255), digits["y_test"])
    assert summary["test_loss"] == pytest.approx(float(losses.mean()), rel=1e-2)


class TooFewClasses(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x.reshape(len(x), -1))


def test_a_model_with_too_few_outputs_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"returns \(1, 3\).*\(1, 4\)"):
        tiny.run(tmp_path, model=TooFewClasses)


def test_a_policy_override_that_matches_nothing_is_a_message(tiny, tmp_path):
    with pytest.raises(UserError, match="'Dense_7' matches no"):
        tiny.run(tmp_path, policy=st.Policy.of("fp16").override({"Dense_7": "fp32"}))
