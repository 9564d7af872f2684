import collections
import re
import signal
import time

import jax
import numpy as np
import pytest

import scaled_training as st
from scaled_training.experiments import load_params
from scaled_training.experiments.tasks.image.task import ImageTask
from scaled_training.experiments.training.devices import Devices
from scaled_training.experiments.training.state import create_state
from scaled_training.experiments.training.steps import Steps
from scaled_training.experiments.workdir.saved_run import checkpoint_steps

pytestmark = pytest.mark.usefixtures("no_plots")


def make_steps(tiny, devices, **overrides):
    config = tiny.config(**overrides)
    return Steps(ImageTask(config), Devices(config, jax.devices()[:devices]))


def largest_share(state):
    held = collections.Counter()
    for leaf in jax.tree.leaves(state):
        for shard in leaf.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return max(held.values()) / sum(leaf.nbytes for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("policy", ["fp16", "fp8"])
def test_four_devices_follow_one(tiny, policy):
    losses, shares = {}, {}
    for devices, sharding in ((1, "data"), (4, "data"), (4, "fsdp")):
        steps = make_steps(tiny, devices, policy=policy, sharding=sharding)
        state = create_state(steps.task, steps.devices)
        step = steps.compile_train_step(state, steps.train_batch(0))
        before = largest_share(state)
        for index in range(24):
            state, metrics = step(state, steps.train_batch(index))
            losses.setdefault((devices, sharding), []).append(float(metrics["loss"]))
        shares[sharding] = max(before, largest_share(state))
    assert losses[1, "data"][-1] < 0.8 * losses[1, "data"][0]
    np.testing.assert_allclose(losses[4, "data"], losses[1, "data"], rtol=0.02)
    np.testing.assert_allclose(losses[4, "fsdp"], losses[1, "data"], rtol=0.02)
    assert shares["data"] == 1
    assert shares["fsdp"] < 0.3
    # In the FSDP step, the first kernel is gathered as float16.
    assert re.findall(r"(\w+)\[64,32\]\S* all-gather", step.as_text()) == ["f16"]


def test_each_device_gets_its_own_rows(tiny):
    steps = make_steps(tiny, 4, accumulation_steps=2)
    shards = [np.asarray(shard.data) for shard in steps.train_batch(3)["image"].addressable_shards]
    assert [shard.shape for shard in shards] == [(2, 2, 8, 8, 1)] * 4
    rows = np.concatenate(shards, axis=1).reshape(16, 8, 8, 1)
    np.testing.assert_array_equal(rows, steps.task.train_batch(3)["image"])


def test_a_checkpoint_restores_onto_other_devices(tiny, finished, tmp_path):
    tiny.run(tmp_path, devices=4, sharding="fsdp", num_epochs=2)
    tiny.run(tmp_path, devices=2, sharding="data")
    losses = [[row["train_loss"] for row in tiny.metrics(workdir)] for workdir in (tmp_path, finished)]
    np.testing.assert_allclose(*losses, rtol=0.02)
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=0.01), *map(load_params, (tmp_path, finished)))


@pytest.mark.parametrize("sharding", ["data", "fsdp"])
def test_a_report_runs_on_one_device(tiny, tmp_path, no_plots, monkeypatch, sharding):
    report, devices, made = st.report, set(), []

    def watched(fn, policy):
        made.append(report(fn, policy=policy))

        def run(*args):
            devices.update(*(leaf.devices() for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)))
            assert len(devices) == 1
            assert len(args[2]["label"]) == 4
            return made[0](*args)

        return run

    monkeypatch.setattr(st, "report", watched)
    tiny.run(tmp_path, devices=4, sharding=sharding, report=True, num_epochs=1)
    assert "Dense_0" in (tmp_path / "report" / "end.txt").read_text()
    assert len(made) == 1  # The end's report reuses the programs of the start's.


def test_two_processes_survive_a_kill(tiny, tmp_path, free_port, compile_cache):
    """The unbroken run is this process's, on two devices. Adding two shards gives the same bits in any order."""
    settings = {"sharding": "fsdp", "checkpoint_every_steps": 2, "keep_checkpoints": 1}
    workdir, logs, started = tmp_path / "run", [tmp_path / "0.log", tmp_path / "1.log"], []
    cached = set(compile_cache.glob("*"))

    def start_both(**changes):
        flags = [f"--coordinator=127.0.0.1:{free_port}", "--num-processes=2"]
        flags += [f"--config.{name}={value}" for name, value in (settings | changes).items()]
        pair = [tiny.start(workdir, *flags, f"--process-id={index}", log=log) for index, log in enumerate(logs)]
        started.extend(pair)
        return pair

    def wait_for_a_checkpoint(pair):
        while not checkpoint_steps(workdir / "checkpoints"):
            assert [process.poll() for process in pair] == [None, None], [log.read_text() for log in logs]
            time.sleep(0.01)

    try:
        first, second = pair = start_both()
        wait_for_a_checkpoint(pair)
        second.kill()
        assert second.wait() == -signal.SIGKILL
        first.kill()  # As a scheduler does, when one process of a job dies.
        first.wait()
        assert not (workdir / "summary.json").exists()
        pair = start_both(checkpoint_every_steps=12)
        assert [process.wait(300) for process in pair] == [0, 0], [log.read_text() for log in logs]
    finally:
        for process in started:
            process.kill()
            process.wait()
    assert "Resuming from step" in logs[0].read_text()
    assert "step" not in logs[1].read_text()
    assert set(compile_cache.glob("*")) == cached  # A cache that only process 0 reads can hang a restart.
    tiny.run(tmp_path / "unbroken", devices=2, **settings | {"checkpoint_every_steps": 0})
    tiny.assert_same_run(workdir, tmp_path / "unbroken")
