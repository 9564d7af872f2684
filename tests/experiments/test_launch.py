import os
import types

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from scaled_training.experiments.cli import launch


def slurm(tasks, rank=0, node=0, visible="0,1,2,3", on_node=4):
    names = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID", "SLURM_NODEID", "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE")
    return {n: str(x) for n, x in zip(names, (tasks, rank, node, visible, on_node), strict=True) if x is not None}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        pytest.param(slurm("1(x2)"), [0, 1, 2, 3], id="a-task-a-host"),
        pytest.param(slurm("1(x2)", visible=None, on_node=None), [], id="unlisted"),
        pytest.param(slurm("4(x2)", rank=2), [2], id="a-task-a-gpu"),
        pytest.param(slurm("2(x2),1", rank=1, node=1), [2, 3], id="two-tasks-a-host"),
        pytest.param(slurm("2(x2),1", node=2), [0, 1, 2, 3], id="the-odd-host"),
        pytest.param(slurm("4", rank=3, visible="3"), [0], id="gpus-per-task"),
        pytest.param(slurm("2", rank=1, visible="2,3"), [0, 1], id="two-gpus-per-task"),
        pytest.param(slurm("4", rank=3, visible=None, on_node=None), None, id="unknown"),
        pytest.param(slurm("1") | {"JAX_LOCAL_DEVICE_IDS": "1"}, None, id="chosen-by-the-user"),
        pytest.param({"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, [], id="open-mpi"),
        pytest.param({}, None, id="tpu"),
    ],
)
def test_a_hosts_processes_share_all_its_gpus(environment, expected):
    assert launch.local_device_ids(environment) == expected


def test_another_run_compiles_no_step_again_once_a_damaged_entry_is_replaced(
    command_line, tiny, tmp_path, monkeypatch, no_plots
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = {name: value for name, value in jax.config.values.items() if "cache" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    (tmp_path / "scaled-training").mkdir()
    (tmp_path / "scaled-training" / "jit_without_a_time_of_use-0-cache").touch()
    events, steps = [], []
    jax.monitoring.register_event_listener(listener := lambda event, **_: events.append(event))
    try:
        for workdir, epochs in (("a", 1), ("a", 2), ("b", 1)):
            events.clear()
            if epochs == 2:  # As a crash leaves it.
                steps[0][0].write_bytes(steps[0][0].read_bytes()[:100])
            assert command_line(*tiny.flags(tmp_path / workdir), f"--config.num_epochs={epochs}")[0] == 0
            steps.append(list((tmp_path / "scaled-training").glob("jit_train_step*-cache")))
    finally:
        jax.monitoring.unregister_event_listener(listener)
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
    assert len(steps[0]) == 1
    assert steps[0][0].stat().st_size > 100
    assert steps == [steps[0]] * 3
    assert "/jax/compilation_cache/cache_hits" in events


def test_the_slurm_recipe_hands_jax_every_gpu(command_line, monkeypatch):
    asked = []

    def initialize(*_, local_device_ids):
        asked.append(local_device_ids)
        raise RuntimeError("no cluster")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setenv("XLA_FLAGS", "")
    for name, value in slurm("1(x2)").items():
        monkeypatch.setenv(name, value)
    assert command_line("--config", "default", "--workdir", "unused", "--distributed")[0] == 2
    assert asked == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("users_cache", "users_flags", "flags", "uses_a_cache"),
    [
        (None, "--other", "--other", False),
        ("/on/each/host", "--other", "--other --xla_gpu_shard_autotuning=false", True),
        ("/on/each/host", "--xla_gpu_shard_autotuning=true", "--xla_gpu_shard_autotuning=true", False),
    ],
)
def test_no_host_waits_for_the_tuning_of_one_that_hit_its_cache(
    monkeypatch, users_cache, users_flags, flags, uses_a_cache
):
    settings = {"jax_compilation_cache_dir": users_cache, "jax_enable_compilation_cache": True}
    at_the_start = []
    monkeypatch.setenv("XLA_FLAGS", users_flags)
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(values=settings, update=settings.__setitem__))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: at_the_start.append(os.environ["XLA_FLAGS"]))
    launch.set_up_process(False, "127.0.0.1:1", 2, 1)
    assert at_the_start == [flags]
    assert (settings["jax_compilation_cache_dir"], settings["jax_enable_compilation_cache"]) == (
        users_cache,
        uses_a_cache,
    )
