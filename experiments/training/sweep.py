"""Sweeps: many runs of one config, each in its own folder, and a comparison of them."""

import collections
import contextlib
import copy
import dataclasses
import hashlib
import os
import re
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

import filelock
import jax
from ml_collections import ConfigDict

from ..config.loading import blamed_on, check_config, field_value, overridden
from ..config.records import captured, describe, record_by_name
from ..errors import Diverged, Interrupted, Refused, UserError
from ..workdir.buckets import as_path, in_bucket
from ..workdir.files import to_csv, write_text
from ..workdir.folder import Busy, changed_fields, check_writable, checkpoint_steps, finished_summary
from ..workdir.logs import METRICS, read_rows
from ..workdir.plots import plot_sweep
from .devices import Devices, on_primary, say
from .train import train_and_evaluate

_SHOWN = ("status", "test_loss", "test_accuracy", "steps", "skipped_steps", "state_bytes_per_param")


@dataclasses.dataclass(frozen=True)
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


def plan_sweep(module: ModuleType, config: ConfigDict, fixed: Collection[str] = ()) -> list[Run]:
    """The runs of a config file's `sweep(add)`, all checked. `fixed` names the fields set on the command line."""
    runs: list[Run] = []

    def add(**overrides: Any) -> None:
        if clash := sorted(overrides.keys() & set(fixed)):
            raise UserError(f"The sweep sets {clash[0]}, so --config.{clash[0]} would be ignored. Remove one of them.")
        overrides = {name: _as_it_is_now(value) for name, value in overrides.items()}
        with overridden(config, overrides):
            check_config(config)
            Devices(config)
            label, folder = _names({name: describe(field_value(config, name)) for name in overrides})
        if any(run.folder.lower() == folder.lower() for run in runs):
            raise UserError(f"The sweep adds {label} twice. Remove one, or give each a seed.")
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


def run_sweep(runs: Sequence[Run], workdir: str | os.PathLike[str], index: int | None = None) -> list[str]:
    """Trains the runs that have not ended, or only run `index`, and compares all. Returns the folders that failed."""
    workdir = as_path(workdir)
    if index is not None and not 0 <= index < len(runs):
        raise UserError(f"--run-index is {index}, but the sweep has {len(runs)} runs. Use 0 to {len(runs) - 1}.")
    on_primary(lambda: check_writable(workdir))
    runs = _in_earlier_folders(runs, workdir)
    on_primary(lambda: _check_workdir(runs, workdir))
    failed = []
    for position, run in enumerate(runs):
        if index in (None, position):
            say(f"\nRun {position} (0 to {len(runs) - 1}): {run.label}")
            if not _train(run, workdir / run.folder):
                failed.append(run.folder)
    on_primary(lambda: _compare(runs, workdir))
    return failed


def _in_earlier_folders(runs: Sequence[Run], workdir: Path) -> list[Run]:
    """Release 0.1.0 left what a function captures out of a folder's name. A run that began there stays there."""
    earlier = []
    for run in runs:
        with run.config() as config:
            earlier.append(_names({name: record_by_name(field_value(config, name)) for name in run.overrides})[1])
    counts = collections.Counter(earlier)
    return [
        dataclasses.replace(run, folder=folder) if counts[folder] == 1 and (workdir / folder).exists() else run
        for run, folder in zip(runs, earlier, strict=True)
    ]


def _check_workdir(runs: Sequence[Run], workdir: Path) -> None:
    if (workdir / "config.json").exists():
        raise UserError(f"{workdir} holds a single run. Choose another workdir for the sweep.")
    for run in runs:
        with run.config() as config:
            changed_fields(workdir / run.folder, config)  # Or the table would mix old results with new.


def _train(run: Run, folder: Path) -> bool:
    """Whether the run came to an end. Diverging is one: it is the answer to the question that the run asked."""
    try:
        with run.config() as config:
            train_and_evaluate(config, folder)
    except Diverged as error:
        say(str(error))
    except Busy as error:
        say(f"Skipped: {error}")
    except (Interrupted, Refused):
        raise
    except Exception as error:
        expected = isinstance(error, UserError)
        cause = str(error) if expected else f"{type(error).__name__}: {error}"
        say(f"The run failed: {cause}" + ("" if expected else f"\nThe details are in {folder / 'error.txt'}."))
        if jax.process_index() == 0:
            try:
                write_text(folder / "error.txt", f"{cause}\n" + ("" if expected else f"\n{traceback.format_exc()}"))
            except OSError as write_error:
                say(f"Could not write {folder / 'error.txt'}: {write_error.strerror}.")
        if jax.process_count() > 1 and not expected:
            raise  # The other processes may not have failed, and would be left on another run.
        return False
    finally:
        jax.clear_caches()  # Compiled steps keep their run's task, and so its data, alive.
    on_primary(lambda: (folder / "error.txt").unlink(missing_ok=True))  # Left by a try with another config.
    return True


def _compare(runs: Sequence[Run], workdir: Path) -> None:
    """Writes sweep.csv and sweep.png from what is on disk, so each job of an array brings them up to date."""
    swept = list(dict.fromkeys(name for run in runs for name in run.overrides))
    with contextlib.nullcontext() if in_bucket(workdir) else filelock.FileLock(workdir / ".sweep.lock"):
        rows = []
        for position, run in enumerate(runs):
            with run.config() as config:
                row = {"index": position, "run": run.folder} | {n: describe(field_value(config, n)) for n in swept}
                rows.append(row | _result(workdir / run.folder, config))
        columns = list(dict.fromkeys(["index", "run", *swept, *_SHOWN, *(name for row in rows for name in row)]))
        columns = [name for name in columns if name != "format_version"]
        write_text(workdir / "sweep.csv", to_csv([columns, *(map(row.get, columns) for row in rows)]))
        labels = [
            run.label if len(run.label) <= 50 else f"{index}: {run.label[:45]}..." for index, run in enumerate(runs)
        ]
        metrics = [read_rows(workdir / run.folder / METRICS) for run in runs]
        plot_sweep(labels, metrics, rows, workdir / "sweep.png")
    table = _table(rows, list(dict.fromkeys(["index", *swept, *_SHOWN])))
    say(f"\n{table}\n\nWrote sweep.csv and sweep.png in {workdir}.")


def _result(folder: Path, config: ConfigDict) -> dict[str, Any]:
    """An error from a try with another config doesn't hide this config's results."""
    if summary := finished_summary(folder, config):
        return summary
    if (folder / "error.txt").exists():
        return {"status": "failed", "error": (folder / "error.txt").read_text(encoding="utf-8").partition("\n")[0]}
    return {"status": "unfinished" if checkpoint_steps(folder / "checkpoints") else "pending"}


def _table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> str:
    def cell(value: Any) -> str:
        return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)[:40]

    lines = [list(columns), *([cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
