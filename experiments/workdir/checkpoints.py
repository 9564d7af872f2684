"""Checkpoints: Orbax writes the arrays in the background, and a manifest holds the checksums that it lacks."""

import contextlib
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization, traverse_util

import scaled_training as st
from scaled_training.core.layout import Layout
from scaled_training.core.scaled_array import is_scaled

from ..errors import Damaged, Refused, UserError
from ..processes import on_primary, say
from ..tasks.task import PyTree
from .buckets import (
    absolute,
    as_path,
    delete_folder,
    explaining_storage,
    files_below,
    for_orbax,
    in_bucket,
    move_file,
    names_in,
)
from .files import FORMAT_VERSION, check_format_version, sync, to_json, write_json
from .folder import SAVING, checkpoint_steps, finished_step
from .tensors import TensorPath, name_of, tensors, with_tensors

_SAVE_SECONDS = 7 * 24 * 3600  # Orbax wants a deadline. Its own, of 20 minutes, is too short for a large model.
_BESIDE_ARRAYS = ("manifest.json", "_CHECKPOINT_METADATA", "commit_success.txt")


class Checkpoints:
    """The `checkpoints` folder of a workdir. Every process takes part in saving."""

    def __init__(self, workdir: Path, keep: int) -> None:
        self.folder, self.keep = absolute(workdir) / "checkpoints", keep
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
            self._step, self._info = step, {"tensors": _describe(tree), **info}
            on_primary(lambda: self._reserve(step))
            self._manager.save(step, args=ocp.args.Composite(arrays=ocp.args.PyTreeSave(_parts(tree))), force=True)

    def _reserve(self, step: int) -> None:
        if (self.folder / str(step)).exists():
            raise _in_the_way(self.folder / str(step))
        (self.folder / f"{SAVING}{step}").touch()

    def _seal(self) -> None:
        path = self.folder / str(self._step)
        manifest = {"format_version": FORMAT_VERSION, "step": self._step, **self._info, "files": _checksums(path)}
        write_json(path / "manifest.json", manifest | {"checksum": _checksum_of(manifest)})
        for entry in [*([] if in_bucket(path) else path.rglob("*")), path, self.folder]:
            sync(entry)
        (self.folder / f"{SAVING}{self._step}").unlink()
        self.prune()

    def prune(self) -> None:
        """For process 0 alone. Deletes the checkpoints that are not kept, but none that a user has put a file in."""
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

    def check_room(self) -> None:
        """For process 0 alone. Refuses what has a checkpoint's name, and is not one."""
        if self.folder.exists() and not self.folder.is_dir():
            raise _in_the_way(self.folder)
        for path in (self.folder / str(step) for step in checkpoint_steps(self.folder)):
            names = set(names_in(path))
            if not path.is_dir() or (names and not names & {"arrays", *_BESIDE_ARRAYS}):
                raise _in_the_way(path)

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

    def newest_intact(self) -> dict[str, Any] | None:
        """For process 0 alone. The manifest of the newest undamaged checkpoint; damaged ones are set aside."""
        self._delete_unfinished()
        for path in (self.folder / str(step) for step in reversed(checkpoint_steps(self.folder))):
            try:
                return _verified(path)
            except Damaged as damage:
                aside = path.with_name(f"damaged-{path.name}")
                aside = path.with_name(f"{aside.name}-{time.time_ns()}") if aside.exists() else aside
                _move_folder(path, aside)
                say(f"Warning: {damage} Moved it to {aside}, and looking for an earlier one.")
        return None


def _in_the_way(path: Path) -> Refused:
    return Refused(
        f"{path} is not the run's own, and is in the way of its checkpoints. Move it, or choose another workdir."
    )


def _is_all_ours(checkpoint: Path) -> bool:
    try:
        saved = _manifest(checkpoint)["files"]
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


def fingerprint(source: str) -> str | None:
    """A digest of the checkpoint that `find` takes from `source`. None if there is none any more."""
    try:
        return _checksum_of(_manifest(locate(source)))
    except UserError:
        return None


def find(source: str | os.PathLike[str], step: int | None) -> tuple[Path, dict[str, Any]]:
    """The folder and the verified manifest of a checkpoint, given itself or its workdir."""
    path = locate(source, step)
    manifest = on_primary(lambda: _verified(path))
    if step not in (None, manifest["step"]):
        raise UserError(f"{source} is the checkpoint of step {manifest['step']}, not {step}.")
    return path, manifest


def locate(source: str | os.PathLike[str], step: int | None = None) -> Path:
    """By default the finished result's checkpoint, which stands while a longer run is under way, or else the newest."""
    path = absolute(as_path(source))
    if (path / "manifest.json").exists():
        return path
    steps = checkpoint_steps(path / "checkpoints")
    if not steps or step not in (None, *steps):
        which = f" of step {step}, only of {', '.join(map(str, steps))}" if steps else ". Give a run's workdir"
        raise UserError(f"{source} has no checkpoint{which}.")
    if step is None:
        finished = finished_step(path)
        step = finished if finished in steps else steps[-1]
    return path / "checkpoints" / str(step)


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / "manifest.json").read_bytes())
        if manifest.pop("checksum") != _checksum_of(manifest):
            raise ValueError
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(path, "manifest.json", missing=isinstance(error, FileNotFoundError)) from None
    check_format_version(manifest, path)
    return manifest


def _verified(path: Path) -> dict[str, Any]:
    manifest = _manifest(path)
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


def _checksum_of(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(to_json(manifest).encode()).hexdigest()


def restore(path: Path, manifest: Mapping[str, Any], like: Mapping[str, PyTree]) -> PyTree:
    """The saved trees that `like` has a tree of `ShapeDtypeStruct`s for, with those shardings."""

    def types(entries: Mapping[str, Any]) -> dict[str, str]:
        # A ScaledArray checks the type of its own data: it takes a narrower one if that widens exactly.
        texts = {name: " * ".join(entry["arrays"].values()) for name, entry in entries.items()}
        texts = {name: text.replace("float8_e8m0fnu", "uint8") for name, text in texts.items()}  # the same bytes
        return {name: re.sub(r"^\w+(?=.*\*)", "", texts[name]) for name in texts if entries[name]["path"][0] in like}

    problem = f"The checkpoint {path} does not fit this run's state"
    _check_same(types(manifest["tensors"]), types(_describe(like)), problem)
    saved = _read(path, jax.tree.map(lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding), _parts(like)))
    pairs = [(leaf, saved[name_of(key)]) for key, leaf in tensors(like).items()]
    try:
        return with_tensors(
            like, [serialization.from_state_dict(x, p) if is_scaled(x) else p["data"] for x, p in pairs]
        )
    except ValueError as error:
        raise UserError(f"{problem}. {error}") from error


def load_params(workdir: str | os.PathLike[str], step: int | None = None) -> dict[Any, Any]:
    """A run's parameters as nested dictionaries of float32 NumPy arrays, whatever its policy.

    `workdir` may also be one checkpoint's folder. `step` defaults to the finished run's, or else the newest.
    """
    return traverse_util.unflatten_dict(_load(workdir, step, "params")).get("params", {})


def load_variables(workdir: str | os.PathLike[str], step: int | None = None) -> dict[Any, Any]:
    """Like `load_params`, for the rest of the model's state: `{"batch_stats": ...}`, or `{}`."""
    return traverse_util.unflatten_dict(_load(workdir, step, "variables")).get("variables", {})


def replace_from(source: str | os.PathLike[str], model: dict[str, PyTree]) -> dict[str, PyTree]:
    """`model`, a task's `params` and `variables`, with the values of another run."""
    saved, wanted = ({name_of(p): x for p, x in t.items()} for t in (_load(source, None, *model), tensors(model)))
    there, here = ({name: list(leaf.shape) for name, leaf in leaves.items()} for leaves in (saved, wanted))
    _check_same(there, here, f"init_from: the model in {source} is not this run's")
    return with_tensors(model, [saved[name] for name in wanted])


@explaining_storage()
def _load(source: str | os.PathLike[str], step: int | None, *groups: str) -> dict[TensorPath, np.ndarray]:
    def widened(entry: Mapping[str, Any], parts: Mapping[str, Any]) -> np.ndarray:
        layout = Layout.from_json(entry["layout"]) if entry.get("layout") else Layout(entry.get("block_size"))
        return np.array(st.ScaledArray.of(layout, **parts) if "scale" in parts else parts["data"])

    path, manifest = find(source, step)
    entries = {name: entry for name, entry in manifest["tensors"].items() if entry["path"][0] in groups}
    args = {name: dict.fromkeys(e["arrays"], ocp.RestoreArgs(restore_type=np.ndarray)) for name, e in entries.items()}
    saved = _read(path, args) if args else {}
    return {tuple(entry["path"]): widened(entry, saved.pop(name)) for name, entry in entries.items()}


def _read(path: Path, restore_args: PyTree) -> PyTree:
    args = ocp.args.PyTreeRestore(jax.tree.map(lambda _: 0, restore_args), restore_args, partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(for_orbax(path / "arrays"), args=args)


def _parts(tree: PyTree) -> dict[str, dict[str, Any]]:
    return {name_of(path): leaf.parts() if is_scaled(leaf) else {"data": leaf} for path, leaf in tensors(tree).items()}


def _describe(tree: PyTree) -> dict[str, dict[str, Any]]:
    types = {n: {k: f"{x.dtype}{list(x.shape)}" for k, x in parts.items()} for n, parts in _parts(tree).items()}
    return {
        name_of(path): {"path": path, "arrays": types[name_of(path)], "layout": is_scaled(x) and x.layout.to_json()}
        for path, x in tensors(tree).items()
    }


def _check_same(saved: Mapping[str, Any], wanted: Mapping[str, Any], problem: str) -> None:
    if names := [name for name in {**saved, **wanted} if saved.get(name) != wanted.get(name)]:
        rows = [f"  {name}: {saved.get(name, 'absent')} there, {wanted.get(name, 'absent')} here" for name in names[:5]]
        rows += [f"  and {len(names) - 5} more"] * (len(names) > 5)
        raise UserError("\n".join([f"{problem}:", *rows, "Use the model and the optimizer that it was saved with."]))
