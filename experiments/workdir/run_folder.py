"""A workdir as its run writes to it: through a local draft, whose changes the ledger takes in."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..config.loading import task_class
from ..config.records import record
from ..config.surroundings import surroundings
from ..errors import Refused, UserError
from ..tasks.task import Input
from .adoption import adopt_run
from .buckets import copy_file, delete_folder, files_below, in_bucket
from .files import write_json
from .folder import CONFIG, SUMMARY, read_config, recorded_inputs, run_ledger
from .ledger import FOLDER, Ledger
from .lock import locked
from .logs import METRICS, SCALES

_CHECKPOINTS = "checkpoints"
_LOGS = (METRICS, SCALES)
_UNCHECKED = (CONFIG, SUMMARY, *_LOGS)  # The run reads these, so they are its own whoever has edited them.


class RunFolder:
    """Every process has one, and only process 0 calls its methods.

    The ledger's notes hold the run's `inputs` and `surroundings`, the names of the files that are `kept` from one
    start to the next, those of the `result`, and the config and summary of a longer run that `diverged`.
    """

    def __init__(self, workdir: Path, config: ConfigDict) -> None:
        self.workdir, self._config = workdir, config
        self._recorded, self._surroundings = record(config), surroundings(config)  # Before any of its code has run.
        self._cleanup = contextlib.ExitStack()
        self.close = self._cleanup.close
        if in_bucket(workdir):  # An object can't be appended to, so there the logs grow in the draft.
            self.draft = self.logs = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        else:
            self.draft, self.logs = workdir / FOLDER / "run" / "draft", workdir
        self._published: dict[str, tuple[int, int, int]] = {}

    def open(self) -> None:
        self._lock = self._cleanup.enter_context(locked(self.workdir))
        run_ledger(self.workdir).complete()

    def check_room(self) -> None:
        self._ledger = check_room(self.workdir, self._config)

    def begin(self, inputs: Mapping[str, Input]) -> None:
        """Makes the draft. A result that stands keeps its config.json, until the next one brings its own."""
        for field, _ in inputs.values():
            self._check_not_an_output(field)
        self._lock.confirm()
        self._ledger.clear_scratch()
        self.draft.mkdir(parents=True, exist_ok=True)
        if not in_bucket(self.workdir):
            self._cleanup.callback(self._discard_draft)
        self._fetch([*self._ledger.notes.get("kept", ()), *_LOGS])
        self._ledger.adopt(_LOGS)
        self._ledger.notes["inputs"] = {**inputs, **recorded_inputs(self.workdir)}
        self._ledger.notes["surroundings"] = self._surroundings
        if not (self.workdir / SUMMARY).exists():
            write_json(self.draft / CONFIG, self._recorded)

    def publish(self) -> None:
        """Takes in what has been written to the draft since the last time. It is no part of a result."""
        self._lock.confirm()
        changed = self._changed()
        kept = {*self._ledger.notes.get("kept", ()), *changed} - set(_LOGS)
        self._ledger.notes["kept"] = sorted(name for name in kept if not name.startswith("events.out."))
        if changed or self._ledger.is_new:
            self._take_in(changed, superseded=[], move=False)

    def end_training(self) -> None:
        """What is written to the draft from now on belongs to the result."""
        self.publish()
        if in_bucket(self.workdir):
            return
        self._fetch(list(_LOGS))
        if (self.workdir / _CHECKPOINTS).exists():
            with contextlib.suppress(OSError):  # For `load_params` in a task's `finish`. A mount may have no links.
                (self.draft / _CHECKPOINTS).symlink_to(self.workdir.resolve() / _CHECKPOINTS)

    def publish_result(self, summary: Mapping[str, Any], *, is_retrained: bool) -> None:
        """Replaces the result. Without new training, the old one's files that were not written again still hold."""
        self._lock.confirm()
        folders = tuple(name for name in task_class(self._config).output_names(self._config) if name.endswith("/"))
        self._ledger.check(folders)
        write_json(self.draft / CONFIG, self._recorded)
        write_json(self.draft / SUMMARY, summary)
        changed = [*(name for name in self._changed() if name != SUMMARY), SUMMARY]  # Last: it marks the run as over.
        notes = self._ledger.notes
        before = notes.get("result", [])
        rewritten = tuple(f"{name.partition('/')[0]}/" for name in changed)
        superseded = [name for name in before if is_retrained or name.startswith(rewritten)]
        notes["result"] = sorted({*before} - {*superseded} | {*changed} - {*notes.get("kept", ()), CONFIG})
        if is_retrained:
            notes.pop("diverged", None)
        self._take_in(changed, superseded, move=True)

    def publish_divergence(self, summary: Mapping[str, Any]) -> None:
        """Records that a longer run diverged, with its report, beside the finished result."""
        self._lock.confirm()
        changed, notes = self._changed(), self._ledger.notes
        notes["diverged"] = {"config": self._recorded, "summary": summary}
        notes["result"] = sorted({*notes.get("result", ()), *changed})
        self._take_in(changed, superseded=[], move=True)

    def _check_not_an_output(self, field: str) -> None:
        """An earlier run's file is ours to replace, but not once it has been made an input."""
        location = self._config.get(field)
        if in_bucket(self.workdir) or not isinstance(location, str):
            return
        for name in task_class(self._config).output_names(self._config):
            if Path(location).expanduser().resolve().is_relative_to((self.workdir / name).resolve()):
                raise Refused(f"The run would overwrite {name}, which is its {field}. Choose another workdir.")

    def _discard_draft(self) -> None:
        with contextlib.suppress(OSError, UserError):  # After a takeover, the draft is the other process's.
            self._lock.confirm()
            delete_folder(self.draft)

    def _take_in(self, names: list[str], superseded: list[str], move: bool) -> None:
        versions = {name: self._version(name) for name in names}
        sources = {name: self.draft / name for name in names}
        self._ledger.publish(sources, superseded=superseded, unchecked=_UNCHECKED, move=move)
        self._published |= versions

    def _fetch(self, names: list[str]) -> None:
        for name in names:
            if (self.workdir / name).exists():
                copy_file(self.workdir / name, self.draft / name)
                self._published[name] = self._version(name)

    def _changed(self) -> list[str]:
        names = [name for name in files_below(self.draft) if name != _CHECKPOINTS]
        return [name for name in names if self._published.get(name) != self._version(name)]

    def _version(self, name: str) -> tuple[int, int, int]:
        status = (self.draft / name).stat()
        return status.st_ino, status.st_mtime_ns, status.st_size


def check_room(workdir: Path, config: ConfigDict) -> Ledger:
    """Refuses a file of the user's that is in the way of one that the run is known to write."""
    ledger = run_ledger(workdir)
    if ledger.is_new and (saved := read_config(workdir)):
        adopt_run(ledger, saved)
    if not ledger.is_pending:
        ledger.check([*_own_names(config), *task_class(config).output_names(config)])
    return ledger


def _own_names(config: ConfigDict) -> list[str]:
    """What the driver writes, whatever the task."""
    names = [CONFIG, SUMMARY, *_LOGS, "curves.png"]
    if config.policy != "none":
        names.append("scales.png")
    if config.policy != "none" and config.report:
        names += [f"report/{when}.{kind}" for when in ("start", "end", "diverged") for kind in ("txt", "json", "png")]
    return names
