"""The one way in which files enter a workdir or leave it, apart from checkpoints and the lines of a log.

Two rules hold here. Nothing is replaced or deleted unless the ledger shows that we wrote it. And a set of files
replaces its predecessor whole: it is first staged, then one write of the ledger commits it, and then it moves in.
If the process dies while it moves, the next one to open the ledger completes the move.
"""

import contextlib
import functools
import os
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import Refused
from .buckets import copy_file, delete_folder, files_below, in_bucket, move_file, names_in
from .files import FORMAT_VERSION, check_format_version, checksum, read_json, sync, write_json
from .signals import postponed_signals

FOLDER = ".ledger"
_BROWSER_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # They are left alone, and are in nobody's way.


class Ledger:
    """What one writer, such as a run or `--predict`, has put in a folder.

    `files` has each name's checksum, or None for a file that is ours whatever it holds, such as a growing log.
    `notes` is the writer's own JSON data, which changes in one step with the files.
    """

    def __init__(self, folder: Path, writer: str) -> None:
        self.folder, self.writer = folder, writer
        self.scratch = folder / FOLDER / writer
        self._path = folder / FOLDER / f"{writer}.json"
        saved = read_json(self._path)
        if saved is not None:
            check_format_version(saved, self._path)
        self.is_new = saved is None
        self.files: dict[str, str | None] = saved["files"] if saved else {}
        self.notes: dict[str, Any] = saved["notes"] if saved else {}
        self._pending: dict[str, Any] | None = saved["pending"] if saved else None

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    def adopt(self, names: Iterable[str]) -> None:
        """Takes these as ours, whatever they hold, from the next `publish` on."""
        self.files |= dict.fromkeys(names)

    def check(self, names: Iterable[str]) -> None:
        """Refuses if another's file is in the way of one of these. A name that ends in `/` takes its whole folder."""
        for name in names:
            if obstacle := self._obstacle_to(name):
                origin = "has changed since the run wrote it" if obstacle in self.files else "is not the run's own"
                target = "it" if obstacle == name else name
                raise Refused(
                    f"{self.folder / obstacle} {origin}, and the run would overwrite {target}. "
                    "Move it elsewhere, or choose another workdir."
                )

    def publish(
        self,
        sources: Mapping[str, Path],
        *,
        superseded: Collection[str] = (),
        unchecked: Collection[str] = (),
        move: bool = False,
    ) -> None:
        """Gives the local files `sources` their names, in that order, and deletes `superseded`: all, or none of it.

        The names in `unchecked` get no checksum. With `move`, the sources may be used up.
        """
        self.complete()
        self.check(sources)
        staging = self.scratch / uuid.uuid4().hex
        new = {name: None if name in unchecked else checksum(source) for name, source in sources.items()}
        stale = [name for name in superseded if name not in new]
        try:
            for name, source in sources.items():
                (move_file if move and not in_bucket(staging) else copy_file)(source, staging / name)
                sync(staging / name)
            with postponed_signals():
                self._pending = {"staging": staging.name, "new": new, "stale": stale}
                self._save()
                self._move_in(list(new))
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                if not Ledger(self.folder, self.writer).is_pending:
                    delete_folder(staging)
            raise

    def complete(self) -> None:
        """Finishes a `publish` that was cut short after its commit."""
        if self._pending is not None:
            staged = files_below(self.scratch / self._pending["staging"])
            waiting = [name for name in self._pending["new"] if name in staged]
            self.check(waiting)
            self._move_in(waiting)

    def clear_scratch(self) -> None:
        """Deletes what an earlier process staged and never committed. Only the folder's sole writer may."""
        self.complete()
        delete_folder(self.scratch)

    def _move_in(self, names: list[str]) -> None:
        assert self._pending is not None
        staging, stale = self.scratch / self._pending["staging"], self._pending["stale"]
        # A folder's old files go first. Until the new ones are in, it then lacks some, and never holds a mixture.
        doomed = [name for name in stale if self._is_ours(name)] + [name for name in names if "/" in name]
        for name in doomed:
            (self.folder / name).unlink(missing_ok=True)
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Without a lock, another process may have completed it.
                move_file(staging / name, self.folder / name)
        for parent in {(self.folder / name).parent for name in [*names, *stale]}:
            self._settle(parent)
        self.files = {name: x for name, x in self.files.items() if name not in stale} | self._pending["new"]
        self._pending = None
        self._save()
        delete_folder(staging)

    def _settle(self, folder: Path) -> None:
        if in_bucket(folder) or not folder.is_dir():
            return
        sync(folder)
        if not names_in(folder) and not folder.is_symlink():
            folder.rmdir()

    def _save(self) -> None:
        if not in_bucket(self._path):
            self._path.parent.mkdir(exist_ok=True)
        contents = {"files": self.files, "notes": self.notes, "pending": self._pending}
        write_json(self._path, {"format_version": FORMAT_VERSION, **contents})
        sync(self._path.parent)
        self.is_new = False

    def _obstacle_to(self, name: str) -> str | None:
        path = self.folder / name
        folders = [*PurePosixPath(name).parents[:-1], *([PurePosixPath(name)] if name.endswith("/") else [])]
        for folder in map(str, folders):
            if _is_taken(self.folder / folder) and not (self.folder / folder).is_dir():
                return folder
        if name.endswith("/"):
            inside = [name + inner for inner in files_below(path) if PurePosixPath(inner).name not in _BROWSER_FILES]
            return next((inner for inner in inside if not self._is_ours(inner)), None)
        return name if _is_taken(path) and not self._is_ours(name) else None

    def _is_ours(self, name: str) -> bool:
        path = self.folder / name
        if name not in self.files or not path.exists() or path.is_dir():
            return False
        return self.files[name] is None or self.files[name] == checksum(path)


def without_runs_files(paths: Iterable[Path]) -> list[Path]:
    """The local `paths`, apart from those that were written as part of a workdir in which they lie."""

    @functools.cache
    def written_in(folder: Path) -> set[str]:
        return {name for path in (folder / FOLDER).glob("*.json") for name in Ledger(folder, path.stem).files}

    def is_written(path: Path, folder: Path) -> bool:
        names = written_in(folder)
        name = path.relative_to(folder).as_posix() if names else ""
        return name in names or name.startswith(("checkpoints/", "events.out.tfevents."))

    return [path for path in paths if not any(is_written(path.absolute(), each) for each in path.absolute().parents)]


def _is_taken(path: Path) -> bool:
    return path.exists() or (not in_bucket(path) and os.path.lexists(path))
