import errno
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import scaled_training as st
from scaled_training.experiments import Interrupted, UserError, load_params
from scaled_training.experiments.tasks.image.task import ImageTask
from scaled_training.experiments.training.loop import Progress
from scaled_training.experiments.workdir import checkpoints, restoring
from scaled_training.experiments.workdir.lock import locked
from scaled_training.experiments.workdir.saved_run import checkpoint_steps

pytestmark = pytest.mark.usefixtures("no_plots")


def saved(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


def largest_file(checkpoint):
    return max((path for path in checkpoint.glob("arrays/**/d/*")), key=lambda path: path.stat().st_size)


def flip_a_bit(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    path.write_bytes(data)


def test_checkpoints_stay_narrow(tiny, finished):
    assert saved(finished) == ["18", "24", "9"]
    kernels = [parts for name, parts in tiny.arrays(finished, 24).items() if name.endswith("kernel")]
    assert [parts["data"].dtype for parts in kernels] == [np.float16] * 4  # Two layers, and their momentum.


def test_kill_at_seeded_moments(tiny, tmp_path):
    """With a checkpoint at every step, some save is under way at almost any moment."""
    settings = {"checkpoint_every_steps": 1, "keep_checkpoints": 2, "policy": "fp8_minimal", "optimizer": "adam"}
    workdir, log, moments = tmp_path / "killed", tmp_path / "log", random.Random(16)
    tiny.run(tmp_path / "unbroken", **settings | {"checkpoint_every_steps": 0})
    for _ in range(3):
        before = checkpoint_steps(workdir / "checkpoints")[-1:]
        flags = [f"--config.{name}={value}" for name, value in settings.items()]
        process = tiny.start(workdir, *flags, log=log)
        while process.poll() is None and checkpoint_steps(workdir / "checkpoints")[-1:] == before:
            time.sleep(0.01)
        with pytest.raises(UserError, match="Another process is using"):
            tiny.run(workdir, **settings)
        time.sleep(moments.uniform(0, 0.15))
        process.kill()
        assert process.wait() == -signal.SIGKILL, log.read_text()
    tiny.run(workdir, **settings | {"checkpoint_every_steps": 12})
    tiny.assert_same_run(workdir, tmp_path / "unbroken")
    assert len(saved(workdir)) == 2


def test_training_goes_on_during_a_save_and_any_stage_of_one_resumes(tiny, finished, tmp_path, monkeypatch, capsys):
    """The save of step 18 is held until step 20 is logged. Copies of the workdir stand for kills at each stage."""
    went_on, take_means, seal = threading.Event(), Progress.take_means, checkpoints.Checkpoints._seal
    workdir, stages = tmp_path / "run", [tmp_path / name for name in ("unsealed", "sealed", "half-deleted")]

    def logging_step(progress):
        if progress.step == 24:
            went_on.set()
            assert copied.wait(60)
        return take_means(progress)

    def held(self):
        if self._step != 18:
            return seal(self)
        assert went_on.wait(60)
        shutil.copytree(workdir, stages[0])
        seal(self)
        for stage in stages[1:]:
            shutil.copytree(workdir, stage)
        copied.set()

    copied = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "take_means", logging_step)
        patch.setattr(checkpoints.Checkpoints, "_seal", held)
        tiny.run(workdir)
    assert jax.tree.map(bytes, tiny.arrays(workdir, 18)) == jax.tree.map(bytes, tiny.arrays(finished, 18))
    largest_file(stages[2] / "checkpoints" / "9").unlink()
    for stage, step in zip(stages, (9, 18, 18), strict=True):
        capsys.readouterr()
        tiny.run(stage, keep_checkpoints=2)
        printed = capsys.readouterr().out
        assert f"Resuming from step {step}." in printed
        assert "damaged" not in printed
        assert saved(stage) == ["18", "24"]
        tiny.assert_same_run(stage, finished)


def test_a_step_may_overwrite_the_arrays_that_are_being_saved(tmp_path):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = step(jax.numpy.zeros(2**22))
    folder = checkpoints.Checkpoints(tmp_path, keep=1)
    with folder.saving():
        folder.save(1, {"params": {"w": array}}, {})
        for _ in range(20):
            array = step(array)
        assert array[0] == 21
    assert np.all(load_params(tmp_path)["w"] == 1)


@pytest.mark.parametrize(
    "format",
    [
        st.Format("e4m3", 24),
        st.Format("e5m2", (2, 16), signed=False),
        st.Format("log4", 32),
        st.Format("e2m1", 16, scale="e4m3"),
    ],
    ids=str,
)
def test_a_tensor_in_any_format_reads_without_the_model_and_into_a_wider_one(tmp_path, format):
    values = np.geomspace(1e-7, 1, 4 * 47, dtype=np.float32).reshape(4, 47)
    stored = jax.jit(lambda x: st.as_scaled_array(x, format))(values)
    folder = checkpoints.Checkpoints(tmp_path, keep=1)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())
    with folder.saving():
        folder.save(1, {"params": {"plain": stored, "scaled": stored}}, {})
    expected = np.asarray(jax.jit(st.asarray)(stored))
    np.testing.assert_array_equal(load_params(tmp_path)["plain"], expected)
    like = jax.eval_shape(lambda: {"params": {"plain": values, "scaled": st.as_scaled_array(values, "float32")}})
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), like)
    for tensor in restoring.restore(*restoring.find(tmp_path, 1), like, lambda _: sharding)["params"].values():
        np.testing.assert_array_equal(np.asarray(tensor), expected)


def test_a_mounted_bucket_needs_no_folder_renamed(tiny, finished, tmp_path, monkeypatch):
    def for_files_alone(rename):
        def checked(source, target, **options):
            if os.path.isdir(source):
                raise OSError(errno.EMFILE, "Too many open files")  # As gcsfuse answers.
            rename(source, target, **options)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, for_files_alone(getattr(os, name)))
    tiny.run(tmp_path, num_epochs=2)
    flip_a_bit(largest_file(tmp_path / "checkpoints" / "12"))
    tiny.run(tmp_path, keep_checkpoints=1)
    assert saved(tmp_path) == ["24", "damaged-12"]
    tiny.assert_same_run(tmp_path, finished)


def test_signals_save_first(tiny, finished, tmp_path, monkeypatch):
    """Each comes while the loop logs the step, mid-epoch."""
    signals, take_means = {4: signal.SIGTERM, 16: signal.SIGINT}, Progress.take_means

    def signalled(progress):
        if progress.step in signals:
            signal.raise_signal(signals[progress.step])
        return take_means(progress)

    monkeypatch.setattr(Progress, "take_means", signalled)
    handlers = list(map(signal.getsignal, signals.values()))  # A shell's background job starts with SIGINT ignored.
    for step, number in signals.items():
        with pytest.raises(Interrupted, match=f"step {step} ") as stop:
            tiny.run(tmp_path)
        assert stop.value.signal_number == number
        assert str(step) in saved(tmp_path)
    assert list(map(signal.getsignal, signals.values())) == handlers
    tiny.run(tmp_path)
    tiny.assert_same_run(tmp_path, finished)
    assert saved(tmp_path) == ["16", "18", "24"]


def test_damaged_checkpoints_are_set_aside_for_the_one_before(tiny, finished, copy, capsys):
    (copy / "summary.json").unlink()
    (copy / "checkpoints" / "30").mkdir()
    flip_a_bit(largest_file(copy / "checkpoints" / "24"))
    truncated = largest_file(copy / "checkpoints" / "18")
    truncated.write_bytes(truncated.read_bytes()[:-1])
    for log, torn in ((copy / "metrics.jsonl", b'{"step": 2'), (next(copy.glob("events.*")), b"\xff" * 30)):
        log.write_bytes(log.read_bytes() + torn)

    tiny.run(copy)

    printed = capsys.readouterr().out
    for expected in (
        "30 is damaged: manifest.json is missing",
        "24 is damaged: arrays/",
        "18 is damaged: arrays/",
        "Resuming from step 9",
    ):
        assert expected in printed
    assert saved(copy) == ["18", "24", "9", "damaged-18", "damaged-24", "damaged-30"]
    tiny.assert_same_run(copy, finished)
    events = event_accumulator.EventAccumulator(str(copy)).Reload().Scalars("train_loss")
    assert [event.step for event in events] == [row["step"] for row in tiny.metrics(finished)]


def test_a_watching_tensorboard_follows_a_resumed_run(tiny, copy):
    board = plugin_event_accumulator.EventAccumulator(str(copy)).Reload()
    assert board.Tensors("train_loss")[-1].step == 24
    (copy / "summary.json").unlink()
    shutil.rmtree(copy / "checkpoints" / "24")  # As if it had been killed: steps 19 to 24 are logged again.
    tiny.run(copy, num_epochs=5)
    for loader in (board, plugin_event_accumulator.EventAccumulator(str(copy))):
        points = [(event.step, event.tensor_proto.float_val[0]) for event in loader.Reload().Tensors("train_loss")]
        assert points == [(row["step"], pytest.approx(row["train_loss"])) for row in tiny.metrics(copy)]
    assert points[-1][0] == 30


def test_a_flipped_bit_is_noticed_in_any_file(copy):
    checkpoint = copy / "checkpoints" / "24"
    manifest = checkpoint / "manifest.json"
    flips = [(path, None) for path in checkpoint.glob("arrays/**/*") if path.is_file() and path.stat().st_size]
    flips += [(manifest, manifest.read_bytes().index(key) + len(key)) for key in (b'"step": ', b'"format_version": ')]
    for path, position in flips:
        flip_a_bit(path, position)
        with pytest.raises(UserError, match="is damaged"):
            load_params(copy)
        flip_a_bit(path, position)
    assert load_params(copy).keys() == {"Dense_0", "Dense_1"}


def test_a_newer_format_is_refused_and_left_alone(tiny, copy):
    (copy / "summary.json").unlink()
    path = copy / "checkpoints" / "24" / "manifest.json"
    manifest = json.loads(path.read_text()) | {"format_version": 2}
    del manifest["checksum"]
    path.write_text(json.dumps(manifest | {"checksum": checkpoints.checksum_of(manifest)}))
    before = tiny.contents(copy)
    with pytest.raises(UserError, match="format version 2"):
        tiny.run(copy)
    assert tiny.contents(copy) == before


def test_a_second_writer_touches_nothing(tiny, copy):
    before = tiny.contents(copy)
    with locked(copy), pytest.raises(UserError, match="Another process"):
        tiny.run(copy, num_epochs=5)
    assert tiny.contents(copy) == before


def test_a_finished_run_is_not_redone(tiny, copy, monkeypatch):
    monkeypatch.setattr(ImageTask, "init", lambda *_: pytest.fail("made the model"))
    before = tiny.contents(copy)
    assert tiny.run(copy, checkpoint_every_steps=5) == json.loads((copy / "summary.json").read_text())
    assert tiny.contents(copy) == before


def test_a_changed_config_is_refused_with_the_fields(tiny, copy, digits, tmp_path):
    np.savez(tmp_path / "other.npz", **digits | {"y_train": digits["y_train"][::-1]})
    before = tiny.contents(copy)
    for overrides, message in [
        ({"learning_rate": 0.5, "seed": 3}, r"learning_rate: 0.03 there, 0.5 now\n  seed: 0 there, 3 now"),
        ({"policy": "fp8"}, r"(?s)policy: 'fp16' there, 'fp8' now.*init_from"),
        ({"model_args.width": 8, "num_epochs": 5}, r"config:\n  model_args: .*\nRestore"),
        ({"num_epochs": 2}, r"can only get longer:\n  num_epochs: 4 there, 2 now"),
        ({"dataset": tmp_path / "other.npz"}, r"whose data changed:\n  dataset"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny.run(copy, **overrides)
    assert tiny.contents(copy) == before


@pytest.mark.parametrize(
    ("deleted", "overrides", "message"),
    [
        ((9, 18, 24), {"num_epochs": 2}, "no checkpoint left"),
        ((9, 18, 24), {"num_epochs": 5}, "no checkpoint left"),
        ((9, 18, 24), {"dataset": "mnist_5k"}, "whose data and"),
        ((18, 24), {"num_epochs": 3}, "at step 24, and can only get longer"),
    ],
)
def test_results_outlive_their_checkpoints(tiny, copy, deleted, overrides, message):
    for step in deleted:
        shutil.rmtree(copy / "checkpoints" / str(step))
    before = tiny.contents(copy)
    with pytest.raises(UserError, match=message) as refusal:
        tiny.run(copy, **overrides)
    assert ("init_from" in str(refusal.value)) == (9 not in deleted)  # It needs a checkpoint.
    assert tiny.run(copy)["steps"] == 24
    assert tiny.contents(copy) == before


def test_changed_model_code_is_refused(tiny, copy):
    config = tiny.config()

    def model(num_classes, width):
        return config.model(num_classes, 2 * width)

    model.__qualname__ = config.model.__qualname__
    with pytest.raises(UserError, match=r"params/Dense_0/bias: \[32\] .* there, \[64\]"):
        tiny.run(copy, model=model, num_epochs=5)


def test_a_longer_run_on_moved_data_equals_one_that_was_always_long(tiny, finished, tmp_path):
    tiny.run(tmp_path / "run", num_epochs=1, dataset=shutil.copy(tiny.dataset, tmp_path))
    tiny.run(tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", finished)


def test_a_full_disk_loses_nothing(tiny, copy, monkeypatch, capfd, caplog):
    """A limit on the size of files makes the system itself refuse Orbax's writes."""
    before, save = tiny.contents(copy / "checkpoints"), checkpoints.Checkpoints.save
    limits, hook = resource.getrlimit(resource.RLIMIT_FSIZE), sys.unraisablehook

    def save_without_room(self, *args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        save(self, *args)
        assert sys.unraisablehook is hook

    try:
        with monkeypatch.context() as patch, pytest.raises(UserError, match=r"(?s)step 27.*File too large.*intact"):
            patch.setattr(checkpoints.Checkpoints, "save", save_without_room)
            tiny.run(copy, num_epochs=5, keep_checkpoints=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tiny.contents(copy / "checkpoints") == before
    assert tiny.run(copy, num_epochs=5)["steps"] == 30
    assert "Traceback" not in capfd.readouterr().err + caplog.text


def test_loaded_params_are_float32_and_score_as_the_run_did(tiny, finished, digits):
    params = load_params(finished)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(np.float32)}
    logits = np.asarray(tiny.config().model(4).apply({"params": params}, digits["x_test"] / 255, train=False))
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(21), digits["y_test"]]
    summary = json.loads((finished / "summary.json").read_text())
    assert summary["test_accuracy"] == np.mean(logits.argmax(axis=1) == digits["y_test"])
    assert summary["test_loss"] == pytest.approx(losses.mean(), rel=3e-3)
    assert not np.array_equal(load_params(finished, step=9)["Dense_0"]["bias"], params["Dense_0"]["bias"])
    with pytest.raises(UserError, match="only of 9, 18, 24"):
        load_params(finished, step=10)


def test_a_new_run_starts_from_another_under_a_different_policy(tiny, finished, tmp_path):
    tiny.run(tmp_path / "a", init_from=finished, policy="none", learning_rate=0.0, num_epochs=1)
    jax.tree.map(np.testing.assert_array_equal, load_params(tmp_path / "a"), load_params(finished))
    with pytest.raises(UserError, match=r"params/Dense_0/bias: \[32\] there, \[8\] here"):
        tiny.run(tmp_path / "b", init_from=finished, **{"model_args.width": 8})
