"""One run from start to end: resume or create the state, train, and write the results."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from ..config.loading import check_config, task_class
from ..config.records import record
from ..errors import Diverged, Missing, explaining_memory
from ..processes import on_primary, say
from ..tasks.task import PyTree, Task
from ..workdir import plots
from ..workdir.buckets import as_path, explaining_storage
from ..workdir.checkpoints import Checkpoints, replace_from, restore
from ..workdir.files import FORMAT_VERSION
from ..workdir.folder import (
    as_begun,
    changed_fields,
    checkpoint_steps,
    ending_of,
    fields_for_training,
    finished_step,
    read_summary,
    refusal,
)
from ..workdir.run_folder import RunFolder
from ..workdir.signals import sigterm_raises
from ..workdir.tensors import overview
from .devices import Devices, avoid_waiting_on_a_cache
from .finished import restore_model, step_in_use
from .inputs import (
    check_continued_run,
    check_earlier_run,
    check_frozen_weights,
    inputs_of,
    load_task,
    load_task_without_data,
)
from .loop import Loop, Progress
from .reports import Reports
from .state import abstract_state, create_state
from .steps import Steps

_SMALLER_STEP = (
    "Lower batch_size, or keep it and raise accumulation_steps. "
    "If the model itself is too large, use a narrower policy, or sharding=fsdp on more devices."
)
_STOPPED_AT_THE_END = "Stopped while writing the results. Rerun the same command to write them."


def train_and_evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str], *, devices: Sequence[jax.Device] | None = None
) -> dict[str, Any]:
    """Runs `config` in `workdir`, or resumes it there, and returns the summary. A finished run is not redone.

    `devices` defaults to all of them. Raises UserError for bad input, Diverged if the run stays non-finite, and
    Interrupted once it has saved after Ctrl-C or SIGTERM.
    """
    workdir = as_path(workdir)
    with explaining_storage():
        avoid_waiting_on_a_cache()
        config = as_begun(workdir, config)
        check_config(config, inputs_may_be_gone=(workdir / "config.json").exists())
        run_devices = Devices(config, devices)
        with contextlib.closing(RunFolder(workdir, config)) as folder:
            on_primary(folder.open)
            summary = _end_of_run(config, folder, run_devices)
        if summary["status"] == "diverged":
            raise _diverged(workdir, summary)
    return summary


def _end_of_run(config: ConfigDict, folder: RunFolder, devices: Devices) -> dict[str, Any]:
    workdir = folder.workdir
    changes = on_primary(lambda: changed_fields(workdir, config))
    summary = on_primary(lambda: ending_of(workdir, config))
    if summary is None:
        with explaining_memory("training", _SMALLER_STEP):
            _run(config, folder, devices, needs_data=bool(changes.keys() & fields_for_training(config)))
        summary = on_primary(lambda: ending_of(workdir, config) or {})
    else:
        check_earlier_run(workdir, config)
        say(f"The run in {workdir} has already {summary['status']}, at step {summary['steps']}.")
        if changes:
            say(f"Nothing was run with the new {', '.join(changes)}.")
    if changes.keys() & set(task_class(config).resumable_fields) and summary["status"] == "finished":
        say(f"To use the trained model on other input, run: --workdir {workdir} --predict INPUT")
    return summary


def _run(config: ConfigDict, folder: RunFolder, devices: Devices, needs_data: bool) -> None:
    """Trains, or only writes the task's files again if the finished run is as long as `config` asks."""
    checkpoints = Checkpoints(folder.workdir, config.keep_checkpoints)
    on_primary(folder.check_room)
    on_primary(checkpoints.check_room)
    finished = on_primary(lambda: finished_step(folder.workdir))
    try:
        task = load_task(config)
        is_trained = task.total_steps == finished
    except Missing:
        if needs_data or not finished:
            raise
        task, is_trained = load_task_without_data(config, folder.workdir), True

    def begin() -> None:
        inputs = inputs_of(task)
        check_continued_run(folder.workdir, config, inputs)
        check_frozen_weights(task, inputs)
        folder.begin(inputs)

    on_primary(begin)
    if is_trained and finished:
        _finish_again(task, folder, devices)
        return
    checkpoints.pinned |= {finished} if finished else set()
    _train(Steps(task, devices), folder, checkpoints, has_result=finished is not None)


def _train(steps: Steps, folder: RunFolder, checkpoints: Checkpoints, has_result: bool) -> None:
    task, devices = steps.task, steps.devices
    loop = _resume_or_start(steps, checkpoints, folder.workdir)
    on_primary(lambda: task.start(folder.draft))
    on_primary(folder.publish)
    say(overview(loop.state))
    say(f"Training to step {task.total_steps} under {_policy_name(task)}, on {_describe(devices)}.")

    reports = Reports(steps, folder.draft / "report")
    if loop.progress.step == 0 and task.total_steps > 0:
        reports.write("start", loop.state.train.params, loop.state.variables, 0)
        on_primary(folder.publish)
    finite = loop.run(folder)
    on_primary(folder.end_training)

    summary = _summary(task, loop, finite)
    params, variables, steps_done = loop.state.train.params, loop.state.variables, loop.progress.step
    del loop  # Frees the optimizer state.
    reports.write("end" if finite else "diverged", params, variables, steps_done)
    del reports  # Frees their compiled programs.
    if has_result and not finite:
        on_primary(lambda: folder.publish_divergence(summary))
        return
    on_primary(lambda: plots.plot_run(folder.draft))
    if finite:
        _say_how_it_went(task, summary)
    if finite and step_in_use(task, summary) != steps_done:
        del params, variables
        best = restore_model(task, devices, folder.workdir, step_in_use(task, summary))
        params, variables = best.train.params, best.variables
    model = devices.to_local_device((params, variables)) if finite else None
    on_primary(lambda: _write_result(task, folder, model, summary, is_retrained=True))
    checkpoints.pinned.clear()
    on_primary(checkpoints.prune)


def _finish_again(task: Task, folder: RunFolder, devices: Devices) -> None:
    workdir = folder.workdir
    summary = on_primary(lambda: read_summary(workdir) or {}) | {"dataset": record(task.config.dataset)}
    step = step_in_use(task, summary)
    if step not in on_primary(lambda: checkpoint_steps(workdir / "checkpoints")):
        changes = on_primary(lambda: changed_fields(workdir, task.config))
        raise refusal(workdir, changes, f"with no checkpoint left of step {step} to write its files from")
    state = restore_model(task, devices, workdir, step)
    model = devices.to_local_device((state.train.params, state.variables))
    on_primary(folder.end_training)
    on_primary(lambda: _write_result(task, folder, model, summary, is_retrained=False))


def _write_result(
    task: Task, folder: RunFolder, model: tuple[PyTree, PyTree] | None, summary: dict[str, Any], is_retrained: bool
) -> None:
    with sigterm_raises(_STOPPED_AT_THE_END):
        own_fields = {} if model is None else task.finish(*model, folder.draft)
        folder.publish_result(summary | own_fields, is_retrained=is_retrained)
    say(f"The results are in {folder.workdir}.")


def _summary(task: Task, loop: Loop, finite: bool) -> dict[str, Any]:
    progress = loop.progress
    summary = {
        "format_version": FORMAT_VERSION,
        "status": "finished" if finite else "diverged",
        "policy": _policy_name(task),
        "dataset": record(task.config.dataset),
        "steps": progress.step,
        "skipped_steps": int(loop.state.skipped_steps),
        "num_params": loop.state.num_params(),
        "state_bytes_per_param": loop.state.bytes_per_param(),
        # An evaluation from before the run diverged is not its result.
        **(progress.test_metrics if finite else {"test_loss": None, "test_accuracy": None}),
    }
    if task.epochs_per_step:
        summary["epoch"] = progress.step * task.epochs_per_step
    if task.keeps_best:
        summary["initial_test_loss"] = progress.initial_loss
        summary |= {"best_test_loss": progress.best_loss, "best_step": progress.best_step}
    return summary


def _say_how_it_went(task: Task, summary: dict[str, Any]) -> None:
    initial, last = summary.get("initial_test_loss"), summary["test_loss"]
    if initial is not None and last > initial:
        say(
            f"Warning: the run ended worse than it began: test_loss rose from {initial:.4f} to {last:.4f}. "
            "Try a lower learning_rate, fewer steps or more data."
        )
    if summary.get("best_step") not in (None, summary["steps"]):
        use = "It is the run's model" if task.uses_best else "It is kept, but the run's model is the last"
        say(f"The best checkpoint is step {summary['best_step']}'s, at {summary['best_test_loss']:.4f}. {use}.")


def _resume_or_start(steps: Steps, checkpoints: Checkpoints, workdir: Path) -> Loop:
    task, config = steps.task, steps.task.config
    manifest = on_primary(checkpoints.newest_intact)
    on_primary(lambda: _check_continues(task, workdir, manifest))
    if manifest is not None:
        like = abstract_state(task, steps.devices)
        state = like.with_arrays(restore(checkpoints.folder / str(manifest["step"]), manifest, like.arrays()))
        say(f"Resuming from step {manifest['step']}.")
        return Loop(steps, checkpoints, state, Progress(**manifest["progress"]))
    if config.init_from:
        say(f"Starting from the parameters in {config.init_from}.")
        state = create_state(task, steps.devices, lambda model: replace_from(config.init_from, model))
    else:
        state = create_state(task, steps.devices)
    return Loop(steps, checkpoints, state, Progress())


def _check_continues(task: Task, workdir: Path, manifest: dict[str, Any] | None) -> None:
    summary = read_summary(workdir)
    ended_at = summary["steps"] if summary else 0
    changes = changed_fields(workdir, task.config)
    if manifest is None:
        if ended_at:
            raise refusal(workdir, changes, "that has ended, with no checkpoint left to continue from")
        return
    reached = max(manifest["step"], ended_at)
    unscored = manifest["step"] == task.total_steps != manifest["progress"]["evaluated_step"]
    if reached > task.total_steps or unscored:
        raise refusal(workdir, changes, f"that is at step {reached}, and can only get longer")


def _diverged(workdir: Path, summary: dict[str, Any]) -> Diverged:
    lines = [
        f"The run diverged: it stayed non-finite, and stopped at step {summary['steps']}. "
        "Try a lower learning_rate or a wider policy, in a new workdir."
    ]
    if (report := workdir / "report" / "diverged.txt").exists():
        lines.append(f"{report} says which layer went first.")
    if (finished := finished_step(workdir)) is not None:
        lines.append(f"The result of step {finished} stands.")
    return Diverged("\n".join(lines))


def _policy_name(task: Task) -> str:
    return "none" if task.policy is None else task.policy.name


def _describe(devices: Devices) -> str:
    kind = devices.mesh.devices[0].device_kind
    if devices.count == 1:
        return f"one {kind} device"
    return f"{devices.count} {kind} devices, {'fully sharded' if devices.fsdp else 'data-parallel'}"
