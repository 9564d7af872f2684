"""Using the model of a finished run: `--evaluate` and `--predict`."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..config.fields import POLICIES, OnResume
from ..config.loading import override
from ..config.records import policy_label, record
from ..errors import UserError, explaining_memory, needs_config
from ..processes import on_primary, say
from ..tasks.registry import TASKS, task_class
from ..tasks.task import Task
from ..workdir.buckets import explaining_storage, files_below
from ..workdir.files import write_text
from ..workdir.ledger import Ledger
from ..workdir.lock import Busy, flocked, locked
from ..workdir.migrations import adopt_table, first_record
from ..workdir.restoring import find, restore
from ..workdir.saved_run import SavedRun, local_view
from .devices import Devices
from .state import State, abstract_state
from .steps import Steps

_FOR_SCORING = {"accumulation_steps", "batch_size", "seed"}  # Training fixed them, but they don't shape the model.


def config_of_run(workdir: Path, given: ConfigDict | None) -> ConfigDict:
    """The config that the run was trained with. `given` supplies what JSON can't hold: classes and functions."""
    on_primary(lambda: _complete_result(workdir))
    saved = SavedRun(workdir).config
    if saved is None:
        raise UserError(f"{workdir} holds no run. Give a finished run's workdir; in a sweep, the folder of one run.")
    config = ConfigDict() if given is None else given
    _restore_fields(config, saved)
    for name, known in (("task", TASKS), ("policy", POLICIES)):
        if isinstance(config[name], str) and config[name] not in known:
            raise needs_config(name, config[name])
    return config


def _restore_fields(config: ConfigDict, saved: Mapping[str, Any]) -> None:
    for name, value in saved.items():
        if isinstance(value, dict) and isinstance(config.get(name), ConfigDict):
            _restore_fields(config[name], value)
        elif name not in config or value not in (record(config[name]), first_record(config[name])):
            with config.unlocked(), config.ignore_type():
                config[name] = tuple(value) if isinstance(value, list) else value


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    before = record(config)
    override(config, overrides)
    allowed = task_class(config).fields_that_change(config, OnResume.FREE, OnResume.DATA, OnResume.EXPORT)
    for name in {name.partition(".")[0] for name in overrides} - allowed - _FOR_SCORING:
        if record(config[name]) != before[name]:
            raise UserError(f"The run was trained with {name}={before[name]}, which can't change now. Leave it out.")


def evaluate(config: ConfigDict, workdir: Path, dataset: str) -> dict[str, float]:
    with _restored(config, workdir, dataset) as (task, devices, state, _):
        return Steps(task, devices).evaluate(state)


def predict(config: ConfigDict, workdir: Path, input: str) -> str:
    with _restored(config, workdir, None) as (task, devices, state, local):
        params, variables = devices.to_local_device((state.train.params, state.variables))
        before = _versions(local, workdir)

        def apply() -> str:
            result = task.predict(params, variables, input, local)
            written = {name: local / name for name, _ in _versions(local, workdir) - before}
            _save_predictions(task, result, workdir, written)
            return result

        return on_primary(apply)


def step_in_use(task: Task, summary: Mapping[str, Any]) -> int:
    """The step whose parameters are the finished run's model."""
    if task.uses_best and "best_step" not in summary:
        raise UserError("This run kept no best checkpoint. Use its last.")
    return (task.uses_best and summary.get("best_step")) or summary["steps"]


def restore_model(task: Task, devices: Devices, workdir: Path, step: int) -> State:
    """The state holds the parameters and variables as they are stored, and only the types of the rest."""
    path, manifest = find(workdir, step)
    state = abstract_state(task, devices)
    like = {name: state.arrays()[name] for name in ("params", "variables")}
    model = restore(path, manifest, like, devices.param_sharding)
    return state.with_arrays(state.arrays() | model)


@contextlib.contextmanager
def _restored(config: ConfigDict, workdir: Path, dataset: str | None) -> Iterator[tuple[Task, Devices, State, Path]]:
    summary = SavedRun(workdir).summary
    if summary is None or summary["status"] != "finished":
        problem = "has not finished. Rerun its command to resume it" if summary is None else "diverged"
        raise UserError(f"The run in {workdir} {problem}.")
    devices = Devices(config)
    with (
        local_view(workdir, task_class(config).needed_files) as local,
        explaining_memory("using the model", "Lower batch_size, or use less data."),
    ):
        task = task_class(config).for_finished_run(config, local, dataset)
        step = step_in_use(task, summary)
        say(f"Using the model of step {step}, under {policy_label(task.policy)}.")
        yield task, devices, restore_model(task, devices, workdir, step), local


def _complete_result(workdir: Path) -> None:
    """Completes a result that its run had committed when it was killed. A live run is completing its own."""
    if Ledger(workdir, "run").is_pending:
        with contextlib.suppress(Busy), locked(workdir):
            Ledger(workdir, "run").complete()


def _versions(local: Path, workdir: Path) -> set[tuple[str, int]]:
    """Tells which files a task has written to its copy of a workdir in a bucket."""
    names = [] if local == workdir else files_below(local)
    return {(name, (local / name).stat().st_mtime_ns) for name in names}


def _save_predictions(task: Task, result: str, workdir: Path, files: dict[str, Path]) -> None:
    """The result is printed in any case, so a workdir that can't take it is no error."""
    if not task.predictions_file and not files:
        return
    try:
        with (
            explaining_storage(),
            tempfile.TemporaryDirectory() as draft,
            flocked(workdir / ".predict.lock", wait=True),
        ):
            ledger = Ledger(workdir, "predict")
            if task.predictions_file:
                adopt_table(ledger)
                files[task.predictions_file] = Path(draft, "predictions")
                write_text(files[task.predictions_file], f"{result}\n")
            ledger.publish(files)
    except UserError as error:
        say(f"The predictions were not saved in the workdir. {error}")
