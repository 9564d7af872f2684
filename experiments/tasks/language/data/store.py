"""Tokens on disk. Data is tokenized once, into the user's cache folder, and a batch reads only what it needs."""

import array
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ....errors import UserError
from ....workdir.files import checksum_of_files, sync, to_json, write_json
from .examples import Example

Facts = dict[str, Any]

_FACTS_FILE = "facts.json"
_KEPT_SECONDS = 30 * 24 * 3600
_READ_BYTES = 2**22


def cached(key: Any, write: Callable[[Path], Facts]) -> tuple[Path, Facts]:
    """The folder that `write` filled for this key, now or in an earlier run, and the facts that it returned."""
    root = _cache_folder()
    folder = root / hashlib.sha256(to_json([key, _code_checksum()]).encode()).hexdigest()[:32]
    try:
        if folder.exists() and _read_facts(folder) is None:  # It is damaged.
            shutil.rmtree(folder)
        if not folder.exists():
            _delete_unused(root)
            _fill(folder, write)
        os.utime(folder)
    except OSError as error:
        raise UserError(
            f"Can't keep the data's tokens in {root}: {error.strerror}. Make room, or move XDG_CACHE_HOME."
        ) from error
    facts = _read_facts(folder)
    assert facts is not None
    return folder, facts


def _cache_folder() -> Path:
    try:
        ours = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "scaled-training")
        ours.mkdir(mode=0o700, parents=True, exist_ok=True)
        (ours / "tokens").mkdir(mode=0o700, exist_ok=True)
        if os.access(ours / "tokens", os.W_OK):
            return ours / "tokens"
    except (OSError, RuntimeError):
        pass
    return Path(_temporary_folder().name)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """For a user without a cache folder. It goes when the process ends."""
    return tempfile.TemporaryDirectory()


@functools.cache
def _code_checksum() -> str:
    """Tokens that another release made may have been made in another way."""
    return checksum_of_files(Path(__file__).parents[1].rglob("*.py"))


def _fill(folder: Path, write: Callable[[Path], Facts]) -> None:
    """The folder appears whole or not at all. If several processes fill it at once, the first to finish wins."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        facts = write(draft)
        for path in draft.iterdir():
            sync(path)
        write_json(draft / _FACTS_FILE, {"facts": facts, "sizes": _sizes(draft)})
        try:
            draft.rename(folder)
        except OSError:
            if _read_facts(folder) is None:
                raise


def _read_facts(folder: Path) -> Facts | None:
    with contextlib.suppress(OSError, ValueError):
        saved = json.loads((folder / _FACTS_FILE).read_bytes())
        if saved["sizes"] == _sizes(folder):
            return saved["facts"]
    return None


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _FACTS_FILE}


def _delete_unused(root: Path) -> None:
    for folder in root.iterdir():
        with contextlib.suppress(OSError):  # Another process may get there first.
            if folder.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(folder)


class ArrayFile:
    """Reads parts of a file. A memory map would count every page that an epoch touches towards the process's size."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.num_bytes = os.fstat(self._descriptor).st_size

    def read(self, dtype: type, offset: int, start: int, end: int) -> np.ndarray:
        """Entries `start` to `end` of the array that begins at the byte `offset`."""
        size = np.dtype(dtype).itemsize
        return np.frombuffer(os.pread(self._descriptor, (end - start) * size, offset + start * size), dtype)

    def add_to(self, digest: Any, start: int, end: int) -> None:
        for offset in range(start, end, _READ_BYTES):
            digest.update(os.pread(self._descriptor, min(_READ_BYTES, end - offset), offset))


class ExampleStore:
    """Examples in one file, each as its length, its tokens, its targets, and its positions if it has any.

    A run's fingerprint is a digest of these bytes, so a change to them would keep earlier runs from resuming.
    """

    _LENGTH_BYTES = 8

    def __init__(self, folder: Path) -> None:
        self._file = ArrayFile(folder / "examples")
        self._offsets = np.fromfile(folder / "offsets", np.int64)
        self.lengths = np.fromfile(folder / "lengths", np.int32)
        self._starts_record = np.fromfile(folder / "starts_record", bool)

    @staticmethod
    def write(folder: Path, records: Iterable[list[Example]]) -> None:
        offsets, lengths, starts_record = array.array("q", [0]), array.array("i"), array.array("b")
        with (folder / "examples").open("wb") as file:
            for examples in records:
                for index, example in enumerate(examples):
                    parts = [np.int64(len(example.tokens)), *(part for part in example if part is not None)]
                    offsets.append(offsets[-1] + file.write(b"".join(part.tobytes() for part in parts)))
                    lengths.append(len(example.tokens))
                    starts_record.append(index == 0)
        for name, values in {"offsets": offsets, "lengths": lengths, "starts_record": starts_record}.items():
            (folder / name).write_bytes(values)

    def record_starts(self) -> np.ndarray:
        """The index of each record's first example."""
        return np.flatnonzero(self._starts_record)

    def read(self, index: int, start: int, end: int) -> Example:
        """A part of an example."""
        length = int(self.lengths[index])
        tokens_at = int(self._offsets[index]) + self._LENGTH_BYTES
        targets_at = tokens_at + 4 * length
        positions_at = targets_at + length
        has_positions = positions_at < self._offsets[index + 1]
        return Example(
            self._file.read(np.int32, tokens_at, start, end),
            self._file.read(bool, targets_at, start, end),
            self._file.read(np.int32, positions_at, start, end) if has_positions else None,
        )

    def add_to(self, digest: Any, examples: range) -> None:
        self._file.add_to(digest, int(self._offsets[examples.start]), int(self._offsets[examples.stop]))
