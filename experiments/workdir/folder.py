"""A run's folder: who may write to it, and which configs may continue it."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from ..config.loading import task_class
from ..config.migrations import migrated
from ..config.records import matches, record
from ..errors import Refused, UserError
from ..training.devices import on_primary
from .buckets import in_bucket
from .files import write_json

# Of the workdir's files and of checkpoints.
FORMAT_VERSION = 1

SAVING = ".saving-"  # With a step, the name of a file that marks that step's checkpoint as unfinished.

# How long a run is, and how its data is read. The data is compared by its contents, once it is loaded.
_LENGTH_AND_DATA = frozenset({"num_epochs", "num_steps", "dataset", "label_column"})
# Where a run runs, and what it writes.
CIRCUMSTANCES = frozenset(
    {
        "sharding",
        "checkpoint_every_steps",
        "keep_checkpoints",
        "log_every_steps",
        "eval_every_steps",
        "max_nonfinite_steps",
        "report",
    }
)


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Creates the folder and keeps other runs out of it. The system drops the lock when its holder dies."""
    if in_bucket(workdir):  # See Mirror.upload.
        on_primary(lambda: check_writable(workdir))
        yield
        return
    lock = filelock.FileLock(workdir / ".lock", timeout=0)

    def acquire() -> None:
        check_writable(workdir)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise Busy(
                f"Another process is using {workdir}. Wait for it, stop it, or choose another workdir."
            ) from None
        except OSError as error:
            raise _unwritable(workdir, error) from error

    on_primary(acquire)
    try:
        yield
    finally:
        lock.release()


class Busy(UserError):
    """Another process holds the workdir."""


def check_writable(workdir: Path) -> None:
    """Creates the folder."""
    try:
        if not in_bucket(workdir):  # There it would create a missing bucket.
            workdir.mkdir(parents=True, exist_ok=True)
        (workdir / ".lock").touch()
    except Exception as error:  # A bucket's client has types of its own.
        raise _unwritable(workdir, error) from error


def _unwritable(workdir: Path, error: Exception) -> UserError:
    cause = "it is a file" if isinstance(error, FileExistsError) else getattr(error, "strerror", None) or repr(error)
    return UserError(f"Can't write to the workdir {workdir}: {cause}. Choose a folder that you can write to.")


def checkpoint_steps(folder: Path) -> list[int]:
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name) and SAVING + name not in names)


def check_format_version(contents: Mapping[str, Any], path: Path) -> None:
    if contents.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {contents.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Use the release of scaled-training that wrote it, or choose another workdir."
        )


def read_summary(workdir: Path) -> dict[str, Any] | None:
    summary = _read_json(workdir / "summary.json")
    if summary is not None:
        check_format_version(summary, workdir / "summary.json")
    return summary


def read_config(workdir: Path) -> dict[str, Any] | None:
    saved = _read_json(workdir / "config.json")
    return None if saved is None else migrated(saved)


def changed_fields(workdir: Path, config: ConfigDict) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each field that differs from the workdir's run. Refuses those that must not."""
    saved = read_config(workdir)
    has_results = bool(checkpoint_steps(workdir / "checkpoints")) or (workdir / "summary.json").exists()
    if saved is None and not has_results and not (workdir / "metrics.jsonl").exists():
        return {}
    if saved is None or not {"task", "policy"} <= saved.keys():
        raise UserError(
            f"{workdir} holds files that a run would overwrite, and no config.json of a run. Choose another workdir."
        )
    if not has_results:
        return {}
    changes = {
        name: (saved.get(name), record(config.get(name)))
        for name in dict.fromkeys([*saved, *config])
        if not matches(saved.get(name), config.get(name))
    }
    if changes.keys() - _LENGTH_AND_DATA - CIRCUMSTANCES - set(task_class(config).resumable_fields):
        raise changed_config(workdir, changes)
    return changes


def changed_config(workdir: Path, changes: Mapping[str, tuple[Any, Any]], why: str = "with another config") -> Refused:
    rows = [f"  {name}: {old!r} there, {new!r} now" for name, (old, new) in changes.items()]
    fix = f"Restore it, or choose another workdir. A new run can start from these weights: --config.init_from={workdir}"
    return Refused("\n".join([f"{workdir} holds a run {why}:", *rows, fix]))


def finished_summary(workdir: Path, config: ConfigDict) -> dict[str, Any] | None:
    """The summary of the workdir's run, if it has ended and `config` asks for nothing more."""
    changes = changed_fields(workdir, config)
    summary = None if changes.keys() & _LENGTH_AND_DATA else read_summary(workdir)
    # The task's own fields may change what it writes at the end, such as a sample. That needs the last checkpoint.
    if summary and summary["status"] == "finished" and changes.keys() - CIRCUMSTANCES:
        return None if summary["steps"] in checkpoint_steps(workdir / "checkpoints") else summary
    return summary


def begin(workdir: Path, recorded_config: Mapping[str, Any]) -> None:
    """Marks the run as under way. The summary goes first, so that it is never seen beside a longer run's config."""
    for name in ("summary.json", "error.txt"):
        if (workdir / name).exists():
            (workdir / name).unlink()
    write_json(workdir / "config.json", recorded_config)


def _read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore it, or choose another workdir.") from error
