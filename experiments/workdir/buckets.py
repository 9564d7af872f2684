"""Paths on a disk or in Google Cloud Storage, whose client differs from a file system in ways that lose data."""

import contextlib
import fnmatch
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, cast

import fsspec
from etils.epath.gpath import PosixGPath

from ..errors import UserError

_CLIENT_MODULES = ("gcsfs", "google", "aiohttp")  # Their errors are not OSErrors.


class _LiteralPath(PosixGPath):
    """A path whose own `[`, `*` or `?` means itself. Orbax lists and deletes through these methods too."""

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        for name in fnmatch.filter(names_in(cast(Path, self)), first):
            if rest:
                yield from (self / name).glob(rest)
            else:
                yield self / name


class _BucketPath(_LiteralPath):
    """Each change names one object, as gcsfs reads a path as a pattern. A refusal is not taken for an absence."""

    def is_dir(self) -> bool:
        try:
            return _client().info(str(self))["type"] == "directory"
        except FileNotFoundError:
            return False

    def iterdir(self) -> Iterator[Self]:
        return self.glob("*")

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            _client().rm_file(str(self))
        except FileNotFoundError:
            if not missing_ok:
                raise

    def rmtree(self, missing_ok: bool = False) -> None:
        for name in _client().find(str(self)):
            _client().rm_file(name)


def _client() -> Any:
    return fsspec.filesystem("gcs", finalize_on_close=True)  # The same instance as epath's.


def as_path(location: str | os.PathLike[str]) -> Path:
    """A local path, or for a `gs://` URL an `epath.Path`, which has the same everyday methods."""
    if in_bucket(location):
        # Orbax and other jobs write behind the back of a cached listing.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
        return cast(Path, _BucketPath(os.fspath(location)))
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(location)):  # Or it would become a folder called `s3:`.
        raise UserError(
            f"{location} is a URL, but not gs://BUCKET/FOLDER. Mount that storage, and give a folder in it."
        )
    return Path(location).expanduser()


def in_bucket(location: str | os.PathLike[str]) -> bool:
    return os.fspath(location).startswith("gs://")


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


def for_orbax(path: Path) -> Any:
    return path if in_bucket(path) else _LiteralPath(path.resolve())


@contextlib.contextmanager
def explaining_storage() -> Iterator[None]:
    """Turns a failure of a disk or a bucket into a UserError."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and not type(error).__module__.startswith(_CLIENT_MODULES):
            raise
        raise UserError(f"{str(error).strip()}\nMend that, then rerun the same command.") from error


def names_in(folder: Path) -> list[str]:
    """Empty if it is not a folder. In a bucket, folders without files don't count: some kinds keep every one."""
    if in_bucket(folder):
        return sorted({name.partition("/")[0] for name in files_below(folder)})
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def files_below(folder: Path) -> list[str]:
    """The names of the files in a folder and below it, relative to it."""
    if in_bucket(folder):
        prefix = str(folder).removeprefix("gs://") + "/"
        names = _client().find(str(folder)) if folder.is_dir() else []
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix) and not name.endswith("/")]
    found = []
    for name in names_in(folder):
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            found += [f"{name}/{inner}" for inner in files_below(path)]
        else:
            found.append(name)
    return found


def copy_file(source: Path, target: Path) -> None:
    """If it is interrupted, `target` may hold a part, in a bucket too."""
    _make_room_for(target)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**20)


def move_file(source: Path, target: Path) -> None:
    """Within a disk or a bucket. `target` is replaced in one step."""
    _make_room_for(target)
    if in_bucket(source):
        _client().mv_file(str(source), str(target))
    else:
        shutil.move(source, target)


def delete_folder(folder: Path) -> None:
    if in_bucket(folder):
        cast(_BucketPath, folder).rmtree()
    elif folder.exists():
        shutil.rmtree(folder)


def _make_room_for(path: Path) -> None:
    if not in_bucket(path):  # There it would create a missing bucket.
        path.parent.mkdir(parents=True, exist_ok=True)
