import pytest

from scaled_training.experiments.workdir import plots

ROWS = [{"step": 1, "train_loss": 9.0, "test_accuracy": 0.5}, {"step": 2, "train_loss": 0.3, "test_accuracy": 0.9}]
RESULT = {"status": "finished", "test_accuracy": 0.9, "state_bytes_per_param": 4.06}


@pytest.fixture
def panels(monkeypatch):
    def draw(labels):
        figures = []
        monkeypatch.setattr(plots.Figure, "savefig", lambda figure, path: figures.append(figure))
        plots.plot_sweep(labels, [ROWS] * len(labels), [RESULT] * len(labels), None)
        figures[0].draw_without_rendering()
        return figures[0].axes

    return draw


def test_a_sweeps_plot_names_its_curves_and_labels_its_axes(panels):
    train, test, last = panels(["policy=none", "policy=fp8"])
    assert [text.get_text() for text in train.get_legend().get_texts()] == ["policy=none", "policy=fp8"]
    assert {"0.5", "1", "2", "5"} <= {text.get_text() for text in train.get_yticklabels()}
    assert all(text.get_text().endswith("%") for text in test.get_yticklabels() + last.get_xticklabels())
    assert last.texts[0].get_text() == "90.00%, 4.06 bytes/param"


def test_a_legend_does_not_cover_a_large_sweep(panels):
    train, _, last = panels([f"seed={seed}" for seed in range(11)])
    assert train.get_legend() is None
    assert len(last.get_yticklabels()) == 11


@pytest.mark.parametrize("first", [2.0, None])
def test_curves_mark_the_steps_that_were_not_finite(first):
    (axes,) = plots._curves([{"step": 10, "train_loss": first}, {"step": 20, "train_loss": None}]).axes
    (marks,) = (line for line in axes.lines if line.get_label() == "not finite")
    assert list(marks.get_xdata()) == ([20] if first else [10, 20])
    assert axes.get_xlim()[1] > 20
