"""A workdir as its run writes to it: through a local draft, whose changes the ledger takes in."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..config.surroundings import Surroundings
from ..errors import UserError
from .buckets import copy_file, delete_folder, files_below, in_bucket
from .files import write_json
from .ledger import FOLDER, Ledger
from .lock import locked
from .logs import METRICS, SCALES
from .saved_run import CHECKPOINTS, CONFIG, SUMMARY, SavedRun

_LOGS = (METRICS, SCALES)
_UNCHECKED = (CONFIG, SUMMARY, *_LOGS)  # The run reads these, so they are its own whoever has edited them.


class RunFolder:
    """Every process has one, and only process 0 calls its methods.

    The ledger's notes hold the run's `inputs` and `surroundings`, the names of the files that are `kept` from one
    start to the next, those of the `result`, and the config and summary of a longer run that `diverged`.
    """

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self._cleanup = contextlib.ExitStack()
        self.close = self._cleanup.close
        if in_bucket(workdir):  # An object can't be appended to, so there the logs grow in the draft.
            self.draft = self.logs = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        else:
            self.draft, self.logs = workdir / FOLDER / "run" / "draft", workdir
        self._published: dict[str, tuple[int, int, int]] = {}

    def open(self) -> None:
        self._lock = self._cleanup.enter_context(locked(self.workdir))
        Ledger(self.workdir, "run").complete()

    def begin(self, recorded: Mapping[str, Any], surroundings: Surroundings, inputs: Mapping[str, Any]) -> None:
        """Makes the draft. A result that stands keeps its config.json, until the next one brings the `recorded` one."""
        saved = SavedRun(self.workdir)
        self._ledger, self._recorded, self._surroundings = saved.ledger, recorded, surroundings
        self._lock.confirm()
        self._ledger.clear_scratch()
        self.draft.mkdir(parents=True, exist_ok=True)
        if not in_bucket(self.workdir):
            self._cleanup.callback(self._discard_draft)
        self._fetch([*self._ledger.notes.get("kept", ()), *_LOGS])
        self._ledger.adopt(_LOGS)
        self._ledger.notes["inputs"] = {**inputs, **saved.inputs}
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
        if (self.workdir / CHECKPOINTS).exists():
            with contextlib.suppress(OSError):  # For `load_params` in a task's `finish`. A mount may have no links.
                (self.draft / CHECKPOINTS).symlink_to(self.workdir.resolve() / CHECKPOINTS)

    def publish_result(self, summary: Mapping[str, Any], outputs: Sequence[str], *, is_retrained: bool) -> None:
        """Replaces the result. Without new training, the old one's files that were not written again still hold."""
        self._lock.confirm()
        self._ledger.check(name for name in outputs if name.endswith("/"))
        write_json(self.draft / CONFIG, self._recorded)
        write_json(self.draft / SUMMARY, summary)
        changed = [*(name for name in self._changed() if name != SUMMARY), SUMMARY]  # Last: it marks the run as over.
        notes = self._ledger.notes
        before = notes.get("result", [])
        rewritten = tuple(f"{name.partition('/')[0]}/" for name in changed)
        superseded = [name for name in before if is_retrained or name.startswith(rewritten)]
        standing = {name for name in before if name not in superseded and (self.workdir / name).exists()}
        notes["kept"] = [name for name in notes.get("kept", ()) if name in changed or (self.workdir / name).exists()]
        notes["result"] = sorted(standing | {*changed} - {*notes["kept"], CONFIG})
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

    def _discard_draft(self) -> None:
        with contextlib.suppress(OSError, UserError):  # After a takeover, the draft is the other process's.
            self._lock.confirm()
            delete_folder(self.draft)

    def _take_in(self, names: list[str], superseded: list[str], move: bool) -> None:
        versions = {name: self._version(name) for name in names}
        sources = {name: self.draft / name for name in names}
        self._ledger.notes["surroundings"] = self._surroundings.settings()
        self._ledger.publish(sources, superseded=superseded, unchecked=_UNCHECKED, move=move)
        self._published |= versions

    def _fetch(self, names: list[str]) -> None:
        for name in names:
            if (self.workdir / name).exists():
                copy_file(self.workdir / name, self.draft / name)
                self._published[name] = self._version(name)

    def _changed(self) -> list[str]:
        names = [name for name in files_below(self.draft) if name != CHECKPOINTS]
        return [name for name in names if self._published.get(name) != self._version(name)]

    def _version(self, name: str) -> tuple[int, int, int]:
        status = (self.draft / name).stat()
        return status.st_ino, status.st_mtime_ns, status.st_size


def driver_names(config: ConfigDict) -> list[str]:
    """What the driver writes, whatever the task."""
    names = [CONFIG, SUMMARY, *_LOGS, "curves.png"]
    if config.policy != "none":
        names.append("scales.png")
    if config.policy != "none" and config.report:
        names += [f"report/{when}.{kind}" for when in ("start", "end", "diverged") for kind in ("txt", "json", "png")]
    return names
