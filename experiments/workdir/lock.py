"""Keeping two processes from writing to one folder."""

import contextlib
import fcntl
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..errors import UserError
from .buckets import in_bucket
from .files import write_text

_FILE = ".lock"


class Busy(UserError):
    """Another process holds the workdir."""


class Lock:
    """A run's hold on its workdir. Where nothing can be locked, the last process to start writing wins."""

    def __init__(self, workdir: Path, is_exclusive: bool) -> None:
        self._path, self._is_exclusive = workdir / _FILE, is_exclusive
        self._token = ""

    def confirm(self) -> None:
        """Call it before writing. The first call takes the workdir over, and later ones check that no other has."""
        if self._is_exclusive:
            return
        if not self._token:
            self._token = uuid.uuid4().hex
            self._path.write_text(self._token)
        elif self._path.read_text() != self._token:
            raise UserError(f"Another process has taken over {self._path.parent}, so this one stops.")


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[Lock]:
    """Creates the folder and keeps other runs out of it."""
    check_writable(workdir)
    with flocked(workdir / _FILE, wait=False) as is_held:
        yield Lock(workdir, is_held)


@contextlib.contextmanager
def flocked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Yields whether the file could be locked: a bucket and some file systems can't. A lock dies with its holder."""
    if in_bucket(path):
        yield False
        return
    with path.open("a") as file, contextlib.ExitStack() as afterwards:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy(
                f"Another process is using {path.parent}. Wait for it, stop it, or choose another workdir."
            ) from None
        except OSError:
            is_held = False
        else:
            is_held = True
            afterwards.callback(fcntl.flock, file.fileno(), fcntl.LOCK_UN)  # A forked child may still have the file.
        yield is_held


def check_writable(workdir: Path) -> None:
    """Creates the folder, and tries all that a run does to a file: it writes one, renames it and deletes it."""
    probe = workdir / f".probe-{uuid.uuid4().hex}"
    try:
        if not in_bucket(workdir):  # There it would create a missing bucket.
            workdir.mkdir(parents=True, exist_ok=True)
        write_text(probe, "")
        probe.unlink()
    except Exception as error:  # A bucket's client has types of its own.
        cause = getattr(error, "strerror", None) or repr(error)
        cause = "it is a file" if isinstance(error, FileExistsError) else cause
        raise UserError(
            f"Can't write to the workdir {workdir}: {cause}. Choose a folder that you can write to."
        ) from error
