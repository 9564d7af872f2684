"""From a config file's `sweep(add)` to its runs, and their folders' names."""

import collections
import contextlib
import copy
import dataclasses
import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

from ml_collections import ConfigDict

from ..config.loading import blamed_on, field_value, overridden
from ..config.records import captured, describe
from ..errors import UserError
from ..tasks.registry import check_config
from ..training.devices import Devices
from ..training.rerun import Rerun
from ..workdir.migrations import first_record


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """Its folder is named by its overrides, so adding or reordering runs doesn't redo the others."""

    folder: str
    label: str
    overrides: Mapping[str, Any]
    base: ConfigDict  # Shared by all runs, because the config's own functions may read it.

    @contextlib.contextmanager
    def config(self) -> Iterator[ConfigDict]:
        with overridden(self.base, self.overrides):
            yield self.base

    @contextlib.contextmanager
    def rerun(self, workdir: Path) -> Iterator[Rerun]:
        """`workdir` is the sweep's."""
        with self.config() as config:
            yield Rerun(config, workdir / self.folder)


def plan_sweep(module: ModuleType, config: ConfigDict, fixed: Collection[str] = ()) -> list[Run]:
    """The runs of a config file's `sweep(add)`, all checked. `fixed` names the fields set on the command line."""
    runs: list[Run] = []
    configs: list[Any] = []

    def add(**overrides: Any) -> None:
        if clash := sorted(overrides.keys() & set(fixed)):
            raise UserError(f"The sweep sets {clash[0]}, so --config.{clash[0]} would be ignored. Remove one of them.")
        overrides = {name: _as_it_is_now(value) for name, value in overrides.items()}
        with overridden(config, overrides):
            check_config(config, inputs_may_be_gone=True)
            Devices(config)
            label, folder = _names({name: describe(field_value(config, name)) for name in overrides})
            described = describe(config)
        for run, other in zip(runs, configs, strict=True):
            if other == described or run.folder.lower() == folder.lower():
                raise UserError(
                    f"The sweep adds one run twice, as ({run.label}) and ({label}). Remove one, or give each a seed."
                )
        configs.append(described)
        runs.append(Run(folder, label, overrides, config))

    with blamed_on(module):
        module.sweep(add)
    if not runs:
        raise UserError(f"sweep(add) in {module.__file__} adds no run. Call add(FIELD=VALUE) for each.")
    for run in runs:
        with run.config():
            if _names({name: describe(field_value(config, name)) for name in run.overrides})[0] != run.label:
                raise UserError(
                    f"The run {run.label} uses a variable that the sweep changes after adding it. "
                    "Bind its value when you add the run, as in: lambda rate, decay=decay: ..."
                )
    return runs


def _as_it_is_now(value: Any) -> Any:
    """Runs start after the loop that adds them has ended. By then its variables hold their last values."""
    if type(value) in (dict, list, tuple):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        items = {key: _as_it_is_now(item) for key, item in pairs}
        return items if isinstance(value, dict) else type(value)(items.values())
    if not isinstance(value, FunctionType) or not value.__closure__:
        return copy.deepcopy(value) if isinstance(value, ConfigDict) else value
    values, names = captured(value), value.__code__.co_freevars
    cells = [CellType(values[n]) if n in values else cell for n, cell in zip(names, value.__closure__, strict=True)]
    function = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, tuple(cells))
    function.__kwdefaults__, function.__name__, function.__qualname__ = (
        value.__kwdefaults__,
        value.__name__,
        value.__qualname__,
    )
    vars(function).update(vars(value))
    return function


def _names(recorded: Mapping[str, Any]) -> tuple[str, str]:
    """A run's label, and its folder: the label where that is a safe name, else a part of it and a digest."""
    parts = [f"{name}={value}" for name, value in recorded.items()] or ["base"]
    exact = ",".join(parts)
    folder = re.sub(r"[^A-Za-z0-9_=,.+-]+", "_", exact)[:100]
    if folder != exact:
        folder += "-" + hashlib.sha256(exact.encode()).hexdigest()[:8]
    return ", ".join(parts), folder


def in_earlier_folders(runs: Sequence[Run], workdir: Path) -> list[Run]:
    """A run stays in the folder that it began in, if that was named by `first_record`."""
    earlier = []
    for run in runs:
        with run.config() as config:
            earlier.append(_names({name: first_record(field_value(config, name)) for name in run.overrides})[1])
    counts = collections.Counter(earlier)
    return [
        dataclasses.replace(run, folder=folder) if counts[folder] == 1 and (workdir / folder).exists() else run
        for run, folder in zip(runs, earlier, strict=True)
    ]
