"""Checkpoints: Orbax writes the arrays in the background, and a manifest holds the checksums that it lacks."""

import contextlib
import hashlib
import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from ..errors import Damaged, Refused, UserError
from ..processes import on_primary, say
from .buckets import absolute, delete_folder, files_below, for_orbax, in_bucket, move_file, names_in
from .files import FORMAT_VERSION, check_format_version, sync, to_json, write_json
from .saved_run import CHECKPOINTS, SAVING, checkpoint_steps
from .tensors import PyTree, describe, name_of, parts_of, tensors

_SAVE_SECONDS = 7 * 24 * 3600  # Orbax wants a deadline. Its own, of 20 minutes, is too short for a large model.
_BESIDE_ARRAYS = ("manifest.json", "_CHECKPOINT_METADATA", "commit_success.txt")


class Checkpoints:
    """The `checkpoints` folder of a workdir. Every process takes part in saving."""

    def __init__(self, workdir: Path, keep: int) -> None:
        self.folder, self.keep = absolute(workdir) / CHECKPOINTS, keep
        self.pinned: set[int] = set()  # Steps that stay, besides the last `keep`.

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Within it `save` may be called. Leaving it waits for the last save."""
        in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE, allow_legacy_atomic_rename=True)
        sealed = ocp.AsyncOptions(timeout_secs=_SAVE_SECONDS, post_finalization_callback=self._seal)
        options = ocp.CheckpointManagerOptions(atomicity_options=in_place, async_options=sealed)
        options.lightweight_initialize = True
        # With no limit on the bytes in flight, the writes are one transaction: a failure leaves none running.
        handler = ocp.PyTreeCheckpointHandler(handler_impl=ocp.BasePyTreeCheckpointHandler(save_concurrent_bytes=None))
        self._manager = ocp.CheckpointManager(
            for_orbax(self.folder), options=options, item_handlers={"arrays": handler}
        )
        logging.getLogger("absl").addFilter(is_news := lambda record: not record.exc_info)  # Failures are raised too.
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(logging.getLogger("absl").removeFilter, is_news)
            afterwards.callback(self._explained()(self._manager.close))
            yield

    def save(self, step: int, tree: PyTree, info: Mapping[str, Any]) -> None:
        """Copies the arrays, and returns while they are written. Older checkpoints go once this one is on disk."""
        with self._explained():
            self._manager.wait_until_finished()
            self._step, self._info = step, {"tensors": describe(tree), **info}
            arrays = {name_of(path): parts_of(leaf) for path, leaf in tensors(tree).items()}
            on_primary(lambda: self._reserve(step))
            self._manager.save(step, args=ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays)), force=True)

    def _reserve(self, step: int) -> None:
        if str(step) in names_in(self.folder):
            raise _in_the_way(self.folder / str(step))
        (self.folder / f"{SAVING}{step}").touch()

    def _seal(self) -> None:
        path = self.folder / str(self._step)
        manifest = {"format_version": FORMAT_VERSION, "step": self._step, **self._info, "files": _checksums(path)}
        write_json(path / "manifest.json", manifest | {"checksum": checksum_of(manifest)})
        for entry in [*([] if in_bucket(path) else path.rglob("*")), path, self.folder]:
            sync(entry)
        (self.folder / f"{SAVING}{self._step}").unlink()
        self.prune()

    def prune(self) -> None:
        """For process 0 alone. Deletes the checkpoints that are not kept, but none that a user has put a file in.

        Orbax's own pruning would delete such a file, and a kill would leave half a checkpoint with no mark on it.
        """
        steps = checkpoint_steps(self.folder)
        kept = {*steps[-self.keep :], *self.pinned}
        kept |= {best for step in kept if (best := self._best_known_at(step))}
        for step in steps:
            if step not in kept and _is_all_ours(self.folder / str(step)):
                (self.folder / f"{SAVING}{step}").touch()
        self._delete_unfinished()

    def _best_known_at(self, step: int) -> int | None:
        """A run that goes on from a checkpoint needs the one that was the best until then."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # It may be damaged, or name none.
            return json.loads((self.folder / str(step) / "manifest.json").read_bytes())["progress"]["best_step"]
        return None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError.
            with contextlib.suppress(OSError):
                self._delete_unfinished()
            cause = getattr(error, "strerror", None) or str(error).partition(" [")[0].rpartition(": ")[2]
            raise UserError(
                f"Could not save the checkpoint of step {self._step} in {self.folder}: {cause}.\n"
                "Earlier checkpoints are intact. Mend that, then rerun the same command to resume."
            ) from error

    def _delete_unfinished(self) -> None:
        for name in names_in(self.folder):
            if marker := re.fullmatch(rf"{re.escape(SAVING)}([0-9]+)", name):
                delete_folder(self.folder / marker[1])
                (self.folder / name).unlink()

    def clear_up(self, damaged: Mapping[str, str]) -> None:
        """For process 0 alone. Deletes unfinished checkpoints, and sets aside the `damaged` of `newest_intact`."""
        self._delete_unfinished()
        for name, damage in damaged.items():
            aside = self.folder / f"damaged-{name}"
            aside = aside.with_name(f"{aside.name}-{time.time_ns()}") if aside.exists() else aside
            _move_folder(self.folder / name, aside)
            say(f"Warning: {damage} Moved it to {aside}.")


def newest_intact(workdir: Path) -> tuple[dict[str, Any] | None, dict[str, str]]:
    """The manifest of the newest undamaged checkpoint, and the name and the damage of each later one."""
    folder, damaged = absolute(workdir) / CHECKPOINTS, dict[str, str]()
    for name in map(str, reversed(checkpoint_steps(folder))):
        try:
            return verified(folder / name), damaged
        except Damaged as damage:
            damaged[name] = str(damage)
    return None, damaged


def check_room(workdir: Path) -> None:
    """Refuses what has a checkpoint's name, and is not one."""
    folder = absolute(workdir) / CHECKPOINTS
    if folder.exists() and not folder.is_dir():
        raise _in_the_way(folder)
    for path in (folder / str(step) for step in checkpoint_steps(folder)):
        names = set(names_in(path))
        if not path.is_dir() or (names and not names & {"arrays", *_BESIDE_ARRAYS}):
            raise _in_the_way(path)


def _in_the_way(path: Path) -> Refused:
    return Refused(
        f"{path} is not the run's own, and is in the way of its checkpoints. Move it, or choose another workdir."
    )


def _is_all_ours(checkpoint: Path) -> bool:
    try:
        saved = read_manifest(checkpoint)["files"]
    except Damaged:
        return False
    return set(files_below(checkpoint)) <= {*saved, *_BESIDE_ARRAYS}


def _move_folder(source: Path, target: Path) -> None:
    """File by file, as a bucket can't rename a folder, mounted or not."""
    if not in_bucket(target):
        target.mkdir()
    for name in files_below(source):
        move_file(source / name, target / name)
    delete_folder(source)


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / "manifest.json").read_bytes())
        if manifest.pop("checksum") != checksum_of(manifest):
            raise ValueError
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(path, "manifest.json", missing=isinstance(error, FileNotFoundError)) from None
    check_format_version(manifest, path)
    return manifest


def verified(path: Path) -> dict[str, Any]:
    manifest = read_manifest(path)
    found = _checksums(path)
    for name, saved in manifest["files"].items():
        if found.get(name) != saved:
            raise Damaged(path, name, missing=name not in found)
    if path.name.isdecimal() and int(path.name) != manifest["step"]:
        raise Damaged(path, f"its name, {manifest['step']},", missing=False)
    return manifest


def _checksums(checkpoint: Path) -> dict[str, dict[str, Any]]:
    found = {}
    for name in files_below(checkpoint / "arrays"):
        with (checkpoint / "arrays" / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            found[f"arrays/{name}"] = {"bytes": file.tell(), "sha256": digest}
    return found


def checksum_of(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(to_json(manifest).encode()).hexdigest()
