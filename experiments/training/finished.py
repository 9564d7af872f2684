"""Using the model of a finished run: `--evaluate` and `--predict`."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import scaled_training as st

from ..config.loading import TASKS, override, task_class
from ..config.records import matches, record
from ..errors import UserError, explaining_memory, needs_config
from ..tasks.task import Task
from ..workdir.buckets import Mirror, mirrored
from ..workdir.checkpoints import find, restore
from ..workdir.folder import CIRCUMSTANCES, read_config, read_summary
from .devices import Devices, on_primary
from .state import State, abstract_state
from .steps import Steps

# How other data is read and scored. No field of the model may change.
_MAY_CHANGE = CIRCUMSTANCES | {"accumulation_steps", "batch_size", "dataset", "label_column", "seed"}


def config_of_run(workdir: Path, given: ConfigDict | None) -> ConfigDict:
    """The config that the run was trained with. `given` supplies what JSON can't hold: classes and functions."""
    saved = read_config(workdir) if workdir.is_dir() else None
    if saved is None or not {"task", "policy"} <= saved.keys():
        raise UserError(f"{workdir} holds no run. Give a finished run's workdir; in a sweep, the folder of one run.")
    config = ConfigDict() if given is None else given
    _restore_fields(config, saved)
    for name, known in (("task", TASKS), ("policy", ["none", *st.Policy.presets()])):
        if isinstance(config[name], str) and config[name] not in known:
            raise needs_config(name, config[name])
    return config


def _restore_fields(config: ConfigDict, saved: Mapping[str, Any]) -> None:
    for name, value in saved.items():
        if isinstance(value, dict) and isinstance(config.get(name), ConfigDict):
            _restore_fields(config[name], value)
        elif name not in config or not matches(value, config[name]):
            with config.unlocked(), config.ignore_type():
                config[name] = tuple(value) if isinstance(value, list) else value


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    before = record(config)
    override(config, overrides)
    allowed = _MAY_CHANGE | set(task_class(config).resumable_fields)
    for name in {name.partition(".")[0] for name in overrides} - allowed:
        if record(config[name]) != before[name]:
            raise UserError(f"The run was trained with {name}={before[name]}, which can't change now. Leave it out.")


def evaluate(config: ConfigDict, workdir: Path, dataset: str) -> dict[str, float]:
    with _restored(config, workdir, dataset) as (task, devices, state, _):
        return Steps(task, devices).evaluate(state)


def predict(config: ConfigDict, workdir: Path, input: str) -> str:
    with _restored(config, workdir, None) as (task, devices, state, mirror):
        params, variables = devices.to_local_device((state.train.params, state.variables))
        result = on_primary(lambda: task.predict(params, variables, input, mirror.local))
        on_primary(mirror.upload)
        return result


@contextlib.contextmanager
def _restored(config: ConfigDict, workdir: Path, dataset: str | None) -> Iterator[tuple[Task, Devices, State, Mirror]]:
    """The state holds the parameters and variables as they are stored, and only the types of the rest."""
    summary = read_summary(workdir)
    if summary is None or summary["status"] != "finished":
        problem = "has not finished. Rerun its command to resume it" if summary is None else "diverged"
        raise UserError(f"The run in {workdir} {problem}.")
    devices = Devices(config)
    with mirrored(workdir) as mirror, explaining_memory("using the model", "Lower batch_size, or use less data."):
        path, manifest = find(workdir, summary["steps"])
        task = task_class(config).for_finished_run(config, mirror.local, dataset)
        state = abstract_state(task, devices)
        model = restore(path, manifest, {name: state.arrays()[name] for name in ("params", "variables")})
        yield task, devices, state.with_arrays(state.arrays() | model), mirror
