"""--evaluate and --predict, for a run whose model is in a config file."""

import json

import numpy as np
import pytest

from scaled_training.experiments.tasks.image.task import ImageTask

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def use(tiny, copy, command_line):
    return lambda *flags: command_line(*tiny.flags(copy)[:4], *flags)


def test_the_runs_own_test_split_scores_as_it_did_in_any_format(use, tiny, copy, digits, tmp_path):
    summary, before = json.loads((copy / "summary.json").read_text()), tiny.contents(copy)
    np.savez(tmp_path / "test.npz", x_test=digits["x_test"], y_test=digits["y_test"])
    table = np.column_stack([digits["y_test"], digits["x_test"].reshape(-1, 64)])
    np.savetxt(tmp_path / "new.csv", table, "%d", ",", header="label" + 64 * ",pixel", comments="")
    for dataset in (tiny.dataset, tmp_path / "test.npz", tmp_path / "new.csv"):
        status, printed, error = use("--evaluate", dataset)
        assert (status, json.loads(printed)) == (
            0,
            pytest.approx({n: summary[n] for n in ("test_loss", "test_accuracy")}),
        )
        assert "Scoring 21 images" in error
    assert tiny.contents(copy) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x[:, :4, :4], y), "are 4x4x1, but the model takes 8x8x1"),
        (lambda x, y: (x, y + 1), "the label 4, which the model was not trained on"),
        (lambda x, y: (x / 255, y), "trained on pixels from"),
    ],
)
def test_data_that_the_model_cannot_take(use, digits, tmp_path, change, message):
    x, y = change(digits["x_test"], digits["y_test"])
    np.savez(tmp_path / "other.npz", x_test=x, y_test=y)
    status, printed, error = use("--evaluate", tmp_path / "other.npz")
    assert (status, printed) == (2, "")
    assert message in error


def test_bad_uses_are_explained(use, command_line, tiny, copy, tmp_path):
    def assert_refused(result, message):
        assert result[0] == 2
        assert message in result[2]

    assert_refused(command_line("--workdir", copy, "--predict", "a.png"), "model is Tiny, from a config file")
    assert_refused(command_line("--workdir", tmp_path, "--predict", "a.png"), "holds no run")
    assert_refused(command_line("--predict", "a.png"), "need --workdir")
    assert_refused(use("--predict", "a.png", "--evaluate", "mnist_5k"), "not allowed with")
    assert_refused(use("--predict", "a.png", "--config.policy=fp8"), "trained with policy=fp16")
    assert_refused(use("--predict", "a.png"), "a.png does not exist")
    assert_refused(use("--predict", copy / "config.json"), "config.json: it is not an image")
    (copy / "summary.json").unlink()
    assert_refused(use("--predict", "a.png"), "has not finished")


def test_a_changed_field_on_a_finished_run_is_not_ignored_in_silence(tiny, copy, monkeypatch, capsys):
    tiny.run(copy, report=True)
    assert "Nothing was run with the new report" in capsys.readouterr().out
    monkeypatch.setattr(ImageTask, "resumable_fields", ("momentum",))
    monkeypatch.setattr(ImageTask, "finish", lambda task, *_: {"momentum": task.config.momentum})
    logged = tiny.metrics(copy)
    assert tiny.run(copy, momentum=0.5)["momentum"] == 0.5
    assert "--predict" in capsys.readouterr().out
    assert tiny.metrics(copy) == logged
