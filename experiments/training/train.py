"""One run from start to end: decide what to do, then train or export, and write the results."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from ..config.fields import OnResume
from ..config.records import policy_label, record
from ..errors import Diverged, explaining_memory
from ..processes import on_primary, say
from ..tasks.registry import check_config
from ..tasks.task import PyTree, Task
from ..workdir import plots
from ..workdir.buckets import as_path, explaining_storage
from ..workdir.checkpoints import Checkpoints
from ..workdir.files import FORMAT_VERSION, to_json
from ..workdir.restoring import replace_from, restore
from ..workdir.run_folder import RunFolder
from ..workdir.saved_run import CONFIG, SavedRun
from ..workdir.signals import sigterm_raises
from ..workdir.tensors import overview
from .decision import Action, Decision, decide
from .devices import Devices, avoid_waiting_on_a_cache
from .finished import restore_model, step_in_use
from .loop import Loop, Progress
from .reports import Reports
from .rerun import Rerun
from .state import abstract_state, create_state
from .steps import Steps

_SMALLER_STEP = (
    "Lower batch_size, or keep it and raise accumulation_steps. "
    "If the model itself is too large, use a policy with fewer bits, or sharding=fsdp on more devices."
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
        check_config(config, inputs_may_be_gone=(workdir / CONFIG).exists())
        run_devices = Devices(config, devices)
        with contextlib.closing(RunFolder(workdir)) as folder, explaining_memory("training", _SMALLER_STEP):
            on_primary(folder.open)
            rerun = Rerun(config, workdir)
            decision, task = decide(rerun)
            summary = _carry_out(decision, task, rerun, folder, run_devices)
        if summary["status"] == "diverged":
            raise _diverged(workdir, summary)
    if on_primary(lambda: rerun.changed(OnResume.EXPORT)):
        say(f"To use the trained model on other input, run: --workdir {workdir} --predict INPUT")
    return summary


def _carry_out(
    decision: Decision, task: Task | None, rerun: Rerun, folder: RunFolder, devices: Devices
) -> dict[str, Any]:
    """Returns the summary."""
    if task is None:
        status, step = decision.summary["status"], decision.summary["steps"]
        say(f"The run in {folder.workdir} has already {status}, at step {step}.")
        if changes := on_primary(lambda: list(rerun.changes)):
            say(f"Nothing was run with the new {', '.join(changes)}.")
        return decision.summary
    on_primary(lambda: folder.begin(rerun.recorded, rerun.surroundings, decision.inputs))
    if decision.action is Action.EXPORT:
        summary = _export(decision, task, folder, devices)
    else:
        summary = _train(decision, Steps(task, devices), folder)
    return json.loads(to_json(summary))  # As a later call will read it.


def _train(decision: Decision, steps: Steps, folder: RunFolder) -> dict[str, Any]:
    task, devices = steps.task, steps.devices
    checkpoints = Checkpoints(folder.workdir, task.config.keep_checkpoints)
    if decision.action is Action.EXTEND:
        checkpoints.pinned.add(decision.summary["steps"])
    on_primary(lambda: checkpoints.clear_up(decision.damaged))
    loop = _first_loop(decision, steps, checkpoints)
    on_primary(lambda: task.start(folder.draft))
    on_primary(folder.publish)
    say(overview(loop.state.train.params))
    say(f"Parameters and optimizer state: {loop.state.bytes_per_param():.2f} bytes per parameter")
    say(f"Training to step {task.total_steps} under {policy_label(task.policy)}, on {_describe(devices)}.")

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
    if decision.summary.get("status") == "finished" and not finite:
        on_primary(lambda: folder.publish_divergence(summary))
        return summary
    on_primary(lambda: plots.plot_run(folder.draft))
    if finite:
        on_primary(lambda: _say_how_it_went(task, summary, folder.workdir))
    if finite and step_in_use(task, summary) != steps_done:
        del params, variables
        best = restore_model(task, devices, folder.workdir, step_in_use(task, summary))
        params, variables = best.train.params, best.variables
    model = devices.to_local_device((params, variables)) if finite else None
    result = on_primary(lambda: _write_result(task, folder, model, summary, is_retrained=True))
    checkpoints.pinned.clear()
    on_primary(checkpoints.prune)
    return result


def _first_loop(decision: Decision, steps: Steps, checkpoints: Checkpoints) -> Loop:
    task, devices, manifest = steps.task, steps.devices, decision.manifest
    if decision.action is not Action.START:
        like = abstract_state(task, devices)
        arrays = restore(checkpoints.folder / str(manifest["step"]), manifest, like.arrays(), devices.param_sharding)
        say(f"Resuming from step {manifest['step']}.")
        return Loop(steps, checkpoints, like.with_arrays(arrays), Progress(**manifest["progress"]))
    if source := task.config.init_from:
        say(f"Starting from the parameters in {source}.")
        state = create_state(task, devices, lambda model: replace_from(source, model))
    else:
        state = create_state(task, devices)
    return Loop(steps, checkpoints, state, Progress())


def _export(decision: Decision, task: Task, folder: RunFolder, devices: Devices) -> dict[str, Any]:
    summary = decision.summary | {"dataset": record(task.config.dataset)}
    step = step_in_use(task, summary)
    say(f"The run has finished. Writing its files again, from the checkpoint of step {step}.")
    state = restore_model(task, devices, folder.workdir, step)
    model = devices.to_local_device((state.train.params, state.variables))
    if decision.starts_again:
        on_primary(lambda: task.start(folder.draft))
    on_primary(folder.end_training)
    return on_primary(lambda: _write_result(task, folder, model, summary, is_retrained=False))


def _write_result(
    task: Task, folder: RunFolder, model: tuple[PyTree, PyTree] | None, summary: dict[str, Any], is_retrained: bool
) -> dict[str, Any]:
    with sigterm_raises(_STOPPED_AT_THE_END):
        own_fields = {} if model is None else task.finish(*model, folder.draft)
        outputs = type(task).output_names(task.config)
        folder.publish_result(summary | own_fields, outputs, is_retrained=is_retrained)
    say(f"The results are in {folder.workdir}.")
    return summary | own_fields


def _summary(task: Task, loop: Loop, finite: bool) -> dict[str, Any]:
    progress = loop.progress
    summary = {
        "format_version": FORMAT_VERSION,
        "status": "finished" if finite else "diverged",
        "policy": task.policy.name if task.policy else "none",
        "dataset": record(task.config.dataset),
        "steps": progress.step,
        "skipped_steps": int(loop.state.skipped_steps),
        "num_params": loop.state.num_params(),
        "state_bytes_per_param": loop.state.bytes_per_param(),
        # An evaluation from before the run diverged is not its result.
        **(progress.test_metrics if finite else {"test_loss": None, "test_accuracy": None}),
    }
    if progress.auto:
        summary["auto"] = progress.auto
    if task.epochs_per_step:
        summary["epoch"] = progress.step * task.epochs_per_step
    if task.keeps_best:
        summary["initial_test_loss"] = progress.initial_loss
        summary |= {"best_test_loss": progress.best_loss, "best_step": progress.best_step}
    return summary


def _say_how_it_went(task: Task, summary: dict[str, Any], workdir: Path) -> None:
    initial, last = summary.get("initial_test_loss"), summary["test_loss"]
    if initial is not None and last > initial:
        say(
            f"Warning: the run ended worse than it began: test_loss rose from {initial:.4f} to {last:.4f}. "
            "Try a lower learning_rate, fewer steps or more data."
        )
    if summary.get("best_step") in set(SavedRun(workdir).steps) - {summary["steps"]}:
        use = "It is the run's model" if task.uses_best else "It is kept, but the run's model is the last"
        say(f"The best checkpoint is step {summary['best_step']}'s, at {summary['best_test_loss']:.4f}. {use}.")


def _diverged(workdir: Path, summary: dict[str, Any]) -> Diverged:
    lines = [
        f"The run diverged: it stayed non-finite, and stopped at step {summary['steps']}. "
        "Try a lower learning_rate or a policy with more bits, in a new workdir."
    ]
    if (report := workdir / "report" / "diverged.txt").exists():
        lines.append(f"{report} says which layer went first.")
    if (finished := SavedRun(workdir).finished_step) is not None:
        lines.append(f"The result of step {finished} stands.")
    return Diverged("\n".join(lines))


def _describe(devices: Devices) -> str:
    kind = devices.mesh.devices[0].device_kind
    if devices.count == 1:
        return f"one {kind} device"
    return f"{devices.count} {kind} devices, {'fully sharded' if devices.fsdp else 'data-parallel'}"
