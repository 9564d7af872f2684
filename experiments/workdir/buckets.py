"""Workdirs in Google Cloud Storage, where a file can't be appended to, renamed or locked."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import fsspec
from etils import epath

from ..errors import UserError


def as_path(location: str | os.PathLike[str]) -> Path:
    """A local path, or for a `gs://` URL an `epath.Path`, which has the same everyday methods."""
    if in_bucket(location):
        # Orbax and other jobs write behind the back of a cached listing.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
        return cast(Path, epath.Path(location))
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(location)):  # Or it would become a folder called `s3:`.
        raise UserError(
            f"{location} is a URL, but not gs://BUCKET/FOLDER. Mount that storage, and give a folder in it."
        )
    return Path(location).expanduser()


def in_bucket(location: str | os.PathLike[str]) -> bool:
    return os.fspath(location).startswith("gs://")


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


def files_below(folder: Path, skip: str = "") -> Iterator[Path]:
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.name not in (skip, ""):  # A bucket may list a folder's placeholder inside it.
            yield from files_below(path) if path.is_dir() else [path]


class Mirror:
    """A local folder for logs, plots and a task's files: the workdir itself, or a copy of the one in a bucket."""

    def __init__(self, workdir: Path, local: Path) -> None:
        self.workdir, self.local = workdir, local
        self._uploaded = self._versions()
        self._owner = ""

    def upload(self) -> None:
        """Copies what has changed. With no lock to take, the last process to start wins, and the others stop here."""
        if self.local is self.workdir:
            return
        lock = self.workdir / ".lock"
        if not self._owner:
            self._owner = uuid.uuid4().hex
            lock.write_text(self._owner)
        elif lock.read_text() != self._owner:
            raise UserError(f"Another process has taken over {self.workdir}, so this one stops.")
        versions = self._versions()
        for path, _ in versions - self._uploaded:
            epath.Path(path).copy(self.workdir / path.relative_to(self.local).as_posix(), overwrite=True)
        self._uploaded = versions

    def _versions(self) -> set[tuple[Path, tuple[int, int]]]:
        paths = () if self.local is self.workdir else files_below(self.local)
        return {(path, (path.stat().st_mtime_ns, path.stat().st_size)) for path in paths}


@contextlib.contextmanager
def mirrored(workdir: Path) -> Iterator[Mirror]:
    if not in_bucket(workdir):
        yield Mirror(workdir, workdir)
        return
    with tempfile.TemporaryDirectory() as local:
        for path in files_below(workdir, skip="checkpoints"):
            copy = Path(local, path.relative_to(workdir))
            copy.parent.mkdir(parents=True, exist_ok=True)
            epath.Path(path).copy(copy)
        yield Mirror(workdir, Path(local))
