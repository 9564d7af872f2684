"""One run from start to end: resume or create the state, train, and write the results."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from ..config.loading import check_config, task_class
from ..config.records import record
from ..errors import Diverged, UserError, explaining_memory
from ..tasks.task import Task
from ..workdir import plots
from ..workdir.buckets import Mirror, as_path, mirrored
from ..workdir.checkpoints import Checkpoints, replace_from, restore
from ..workdir.files import write_json
from ..workdir.folder import (
    FORMAT_VERSION,
    begin,
    changed_config,
    changed_fields,
    finished_summary,
    locked,
    read_summary,
)
from ..workdir.tensors import overview
from .devices import Devices, on_primary, say
from .loop import Loop, Progress
from .reports import Reports
from .state import abstract_state, create_state
from .steps import Steps

_LESS_DATA = "Every process holds all of it. Use a part of the data, or smaller images."
_SMALLER_STEP = (
    "Lower batch_size, or keep it and raise accumulation_steps. "
    "If the model itself is too large, use a narrower policy, or sharding=fsdp on more devices."
)


def train_and_evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str], *, devices: Sequence[jax.Device] | None = None
) -> dict[str, Any]:
    """Runs `config` in `workdir`, or resumes it there, and returns the summary. A finished run is not redone.

    `devices` defaults to all of them. Raises UserError for bad input, Diverged if the run stays non-finite, and
    Interrupted once it has saved after Ctrl-C or SIGTERM.
    """
    workdir = as_path(workdir)
    check_config(config)
    run_devices = Devices(config, devices)
    with locked(workdir):
        summary = on_primary(lambda: finished_summary(workdir, config))
        changes = on_primary(lambda: changed_fields(workdir, config))
        if summary is None:
            try:
                with mirrored(workdir) as mirror, explaining_memory("training", _SMALLER_STEP):
                    summary = _train(config, mirror, run_devices)
            except OSError as error:
                raise UserError(f"{error}\nMend that, then rerun the same command to resume.") from error
        else:
            say(f"The run in {workdir} has already {summary['status']}, at step {summary['steps']}.")
            if changes:
                say(f"Nothing was run with the new {', '.join(changes)}.")
        if changes.keys() & set(task_class(config).resumable_fields) and summary["status"] == "finished":
            say(f"To use the trained model on other input, run: --workdir {workdir} --predict INPUT")
    if summary["status"] == "diverged":
        report = workdir / "report" / "diverged.txt"
        raise Diverged(
            f"The run diverged: it stayed non-finite, and stopped at step {summary['steps']}. "
            "Try a lower learning_rate or a wider policy, in a new workdir."
            + (f"\n{report} says which layer went first." if report.exists() else "")
        )
    return summary


def _train(config: ConfigDict, mirror: Mirror, devices: Devices) -> dict[str, Any]:
    workdir, recorded = mirror.workdir, record(config)
    with explaining_memory("loading the data", _LESS_DATA):
        task = task_class(config)(config)
    steps = Steps(task, devices)
    on_primary(mirror.upload)
    loop = _resume_or_start(steps, workdir)
    on_primary(lambda: begin(workdir, recorded))
    on_primary(lambda: task.start(mirror.local))
    say(overview(loop.state))
    say(f"Training to step {task.total_steps} under {_policy_name(task)}, on {_describe(devices)}.")

    reports = Reports(steps, mirror.local / "report")
    if loop.progress.step == 0 and task.total_steps > 0:
        reports.write("start", loop.state.train.params, loop.state.variables, 0)
    finite = loop.run(mirror)

    summary = {
        "format_version": FORMAT_VERSION,
        "status": "finished" if finite else "diverged",
        "policy": _policy_name(task),
        "dataset": record(config.dataset),
        "steps": loop.progress.step,
        "skipped_steps": int(loop.state.skipped_steps),
        "num_params": loop.state.num_params(),
        "state_bytes_per_param": loop.state.bytes_per_param(),
        # An evaluation from before the run diverged is not its result.
        **(loop.progress.test_metrics if finite else {"test_loss": None, "test_accuracy": None}),
    }
    params, variables, steps_done = loop.state.train.params, loop.state.variables, loop.progress.step
    del loop  # Frees the optimizer state.
    reports.write("end" if finite else "diverged", params, variables, steps_done)
    del reports  # Frees their compiled programs.
    if finite:
        params, variables = devices.to_local_device((params, variables))
        summary |= on_primary(lambda: task.finish(params, variables, mirror.local))
    on_primary(lambda: plots.plot_run(mirror.local))
    on_primary(mirror.upload)
    on_primary(lambda: write_json(workdir / "summary.json", summary))  # Last: it marks the run as over.
    say(f"The results are in {workdir}.")
    return on_primary(lambda: read_summary(workdir) or {})


def _resume_or_start(steps: Steps, workdir: Path) -> Loop:
    task, config = steps.task, steps.task.config
    checkpoints = Checkpoints(workdir, config.keep_checkpoints)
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


def _check_continues(task: Task, workdir: Path, manifest: Mapping[str, Any] | None) -> None:
    summary = read_summary(workdir)
    if manifest is None and summary is None:
        return
    changes = changed_fields(workdir, task.config)
    if manifest is None:
        raise changed_config(workdir, changes, "that has ended, with no checkpoint left to continue from")
    if manifest["data_fingerprint"] != task.data_fingerprint:
        contents = (manifest["data_fingerprint"][:12], task.data_fingerprint[:12])
        raise changed_config(workdir, changes | {"the data's checksum": contents}, "on other data")
    reached = max(manifest["step"], summary["steps"] if summary else 0)
    unscored = manifest["step"] == task.total_steps != manifest["progress"]["evaluated_step"]
    if reached > task.total_steps or unscored:
        raise changed_config(workdir, changes, f"that is at step {reached}, and can only get longer")


def _policy_name(task: Task) -> str:
    return "none" if task.policy is None else task.policy.name


def _describe(devices: Devices) -> str:
    kind = devices.mesh.devices[0].device_kind
    if devices.count == 1:
        return f"one {kind} device"
    return f"{devices.count} {kind} devices, {'fully sharded' if devices.fsdp else 'data-parallel'}"
