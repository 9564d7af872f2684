"""Lists the files of a data set: each once, and without what is no part of it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import UserError
from ...processes import say


def is_clutter(name: str) -> bool:
    """What editors, archivers and file browsers leave behind."""
    return name.startswith((".", "~$", "__MACOSX", "lost+found", "Thumbs.db", "desktop.ini", "@eaDir"))


def subfolders(folder: Path) -> list[Path]:
    return _entries(folder)[0]


def walk(folder: Path, depth: float = float("inf")) -> Iterator[Path]:
    """The files in a folder and up to `depth` folders below it, in order. Links to folders are followed once."""
    seen = set()

    def visit(parent: Path, level: int) -> Iterator[Path]:
        if level <= depth and parent.resolve() not in seen:
            seen.add(parent.resolve())
            folders, files = _entries(parent)
            yield from files
            for inner in folders:
                yield from visit(inner, level + 1)

    return visit(folder, 0)


def warn_of_skipped(paths: Sequence[Path], why: str = "not of a known image type") -> None:
    if paths:
        say(f"Skipped {len(paths):,} file{'s' * (len(paths) > 1)} {why}, such as {paths[0]}.")


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    try:
        with os.scandir(folder) as scan:
            is_folder = {entry.name: entry.is_dir() for entry in scan if not is_clutter(entry.name)}
    except OSError as error:
        raise UserError(f"Can't read {error.filename}: {error.strerror}.") from error
    folders = [folder / name for name in sorted(is_folder) if is_folder[name]]
    if _is_workdir(folder):
        folders = [path for path in folders if path.name not in ("checkpoints", "report")]
    files = [folder / name for name in sorted(is_folder) if not is_folder[name]]
    return [path for path in folders if not _leads_back(path) and not _is_workdir(path)], files


def _leads_back(folder: Path) -> bool:
    """Whether it is a link to a folder that it lies in."""
    if not folder.is_symlink():
        return False
    return any(above.resolve().is_relative_to(folder.resolve()) for above in folder.absolute().parents)


def _is_workdir(folder: Path) -> bool:
    """A run's plots are no class."""
    return os.path.exists(folder / ".lock") or os.path.exists(folder / ".sweep.lock")
