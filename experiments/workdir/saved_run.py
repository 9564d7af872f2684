"""What a workdir holds, read as if this release had written it."""

import contextlib
import fnmatch
import functools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from . import migrations
from .buckets import absolute, as_path, copy_file, files_below, in_bucket, names_in
from .files import check_format_version, read_json
from .ledger import FOLDER, Ledger

CONFIG = "config.json"
SUMMARY = "summary.json"
CHECKPOINTS = "checkpoints"
SAVING = ".saving-"  # With a step, the name of a file that marks that step's checkpoint as not whole.


class SavedRun:
    """Each part is read once, when it is first asked for. The workdir may be empty or absent."""

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir

    @classmethod
    def around(cls, location: str) -> Self:
        """The run of a workdir, or of a checkpoint's folder."""
        path = absolute(as_path(location))
        return cls(path.parent.parent if path.parent.name == CHECKPOINTS else path)

    @functools.cached_property
    def config(self) -> dict[str, Any] | None:
        """None if there is no config.json, or it is another program's."""
        saved = read_json(self.workdir / CONFIG)
        return migrations.migrated_config(saved) if saved and {"task", "policy"} <= saved.keys() else None

    @functools.cached_property
    def summary(self) -> dict[str, Any] | None:
        summary = read_json(self.workdir / SUMMARY)
        if summary is not None:
            check_format_version(summary, self.workdir / SUMMARY)
        return summary

    @functools.cached_property
    def steps(self) -> list[int]:
        return checkpoint_steps(self.workdir / CHECKPOINTS)

    @functools.cached_property
    def ledger(self) -> Ledger:
        """`RunFolder` describes its notes."""
        ledger = Ledger(self.workdir, "run")
        if ledger.is_new and self.config:
            migrations.adopt_run(ledger, self.config, self.steps)
        return ledger

    @property
    def has_results(self) -> bool:
        return bool(self.steps) or (self.workdir / SUMMARY).exists()

    @property
    def finished_step(self) -> int | None:
        """The last step of the result that stands, if there is one."""
        return self.summary["steps"] if self.summary and self.summary["status"] == "finished" else None

    @property
    def inputs(self) -> dict[str, Sequence[str]]:
        """What the results were made from: for each input's name, its config field and its digest."""
        return self.ledger.notes.get("inputs", {}) if self.has_results else {}


def checkpoint_steps(folder: Path) -> list[int]:
    names = names_in(folder)
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name) and SAVING + name not in names)


@contextlib.contextmanager
def local_view(workdir: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """The workdir itself, or a temporary copy of those files in its bucket that match a pattern."""
    if not in_bucket(workdir):
        yield workdir
        return
    with tempfile.TemporaryDirectory() as local:
        for name in files_below(workdir):
            is_internal = name.startswith((f"{CHECKPOINTS}/", FOLDER))
            if not is_internal and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
                copy_file(workdir / name, Path(local, name))
        yield Path(local)
