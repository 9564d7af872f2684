"""Finds a checkpoint, and reads it into a run's state or into NumPy arrays."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization, traverse_util

import scaled_training as st

from ..errors import UserError
from ..processes import on_primary
from .buckets import absolute, as_path, explaining_storage, for_orbax
from .checkpoints import checksum_of, read_manifest, verified
from .migrations import migrated_tensor
from .saved_run import CHECKPOINTS, SavedRun
from .tensors import PyTree, TensorPath, is_scaled, name_of, parts_of, tensors, with_tensors

Entries = Mapping[str, Mapping[str, Any]]  # Of a manifest, by their tensors' names.
ShardingOf = Callable[[Sequence[int]], jax.sharding.Sharding]


def fingerprint(source: str) -> str | None:
    """A digest of the checkpoint that `find` takes from `source`. None if there is none any more."""
    try:
        return checksum_of(read_manifest(_locate(source, None)))
    except UserError:
        return None


def find(source: str | os.PathLike[str], step: int | None) -> tuple[Path, dict[str, Any]]:
    """The folder and the verified manifest of a checkpoint, given itself or its workdir."""
    path = _locate(source, step)
    manifest = on_primary(lambda: verified(path))
    if step not in (None, manifest["step"]):
        raise UserError(f"{source} is the checkpoint of step {manifest['step']}, not {step}.")
    return path, manifest


def _locate(source: str | os.PathLike[str], step: int | None) -> Path:
    """By default the finished result's checkpoint, which stands while a longer run is under way, or else the newest."""
    path = absolute(as_path(source))
    if (path / "manifest.json").exists():
        return path
    run = SavedRun(path)
    if not run.steps or step not in (None, *run.steps):
        which = f" of step {step}, only of {', '.join(map(str, run.steps))}" if run.steps else ". Give a run's workdir"
        raise UserError(f"{source} has no checkpoint{which}.")
    if step is None:
        step = run.finished_step if run.finished_step in run.steps else run.steps[-1]
    return path / CHECKPOINTS / str(step)


def restore(path: Path, manifest: Mapping[str, Any], like: Mapping[str, PyTree], sharding_of: ShardingOf) -> PyTree:
    """The saved trees that `like` has a tree of `ShapeDtypeStruct`s for, with its formats and shardings.

    `sharding_of(shape)` says where an array goes while it is read.
    """
    entries, targets = _entries(manifest, *like), {name_of(key): leaf for key, leaf in tensors(like).items()}
    there = {name: f"{entry['shape']} {entry['dtype']}" for name, entry in entries.items()}
    here = {name: f"{list(leaf.shape)} {leaf.dtype}" for name, leaf in targets.items()}
    _check_same(there, here, f"The checkpoint {path} does not fit this run's state")
    saved = _read(path, entries, lambda shape: ocp.ArrayRestoreArgs(sharding=sharding_of(shape)))
    restored = with_tensors(like, [_held_like(x, entries[name], saved.pop(name)) for name, x in targets.items()])
    return jax.device_put(restored, jax.tree.map(lambda leaf: leaf.sharding, like))


def _held_like(target: Any, entry: Mapping[str, Any], parts: dict[str, Any]) -> Any:
    """A tensor keeps its bits, unless this release holds it in another format than the one that saved it."""
    if not is_scaled(target):
        return st.asarray(_tensor(entry, parts))
    if not entry["format"] or st.Format(**entry["format"]) != target.format:
        parts = parts_of(st.as_scaled_array(_tensor(entry, parts), target.format))
    return serialization.from_state_dict(target, parts)


def _tensor(entry: Mapping[str, Any], parts: dict[str, Any]) -> Any:
    """As it was saved."""
    if not entry["format"]:
        return parts["data"]
    return serialization.from_state_dict(_abstract(tuple(entry["shape"]), st.Format(**entry["format"])), parts)


@functools.cache
def _abstract(shape: tuple[int, ...], format: st.Format) -> st.ScaledArray:
    return jax.eval_shape(lambda x: st.as_scaled_array(x, format), jax.ShapeDtypeStruct(shape, np.float32))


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
    path, manifest = find(source, step)
    entries = _entries(manifest, *groups)
    saved = _read(path, entries, lambda _: ocp.RestoreArgs(restore_type=np.ndarray)) if entries else {}
    return {tuple(entry["path"]): np.array(_tensor(entry, saved.pop(name))) for name, entry in entries.items()}


def _entries(manifest: Mapping[str, Any], *groups: str) -> Entries:
    return {name: migrated_tensor(entry) for name, entry in manifest["tensors"].items() if entry["path"][0] in groups}


def _read(path: Path, entries: Entries, args_for: Callable[[list[int]], ocp.RestoreArgs]) -> dict[str, Any]:
    """Each tensor's parts. A part's type is written as in `float16[3, 4]`."""
    types = {name: entry["arrays"] for name, entry in entries.items()}
    restore_args = jax.tree.map(lambda text: args_for(json.loads(text[text.index("[") :])), types)
    args = ocp.args.PyTreeRestore(jax.tree.map(lambda _: 0, types), restore_args, partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(for_orbax(path / "arrays"), args=args)


def _check_same(saved: Mapping[str, Any], wanted: Mapping[str, Any], problem: str) -> None:
    if names := [name for name in {**saved, **wanted} if saved.get(name) != wanted.get(name)]:
        rows = [f"  {name}: {saved.get(name, 'absent')} there, {wanted.get(name, 'absent')} here" for name in names[:5]]
        rows += [f"  and {len(names) - 5} more"] * (len(names) > 5)
        raise UserError("\n".join([f"{problem}:", *rows, "Use the model and the optimizer that it was saved with."]))
