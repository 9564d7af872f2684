"""The tensors in an Orbax checkpoint, whichever release and policy saved them.

Orbax keeps each leaf's path, shape and type, but no static field. So a `ScaledArray`'s format is read from the name of
its scale, or failing that from the shapes of its parts.
"""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..core import guard
from ..core.earlier_releases import names_its_format
from ..core.formats import Format
from ..core.layout import Layout, read_scale_key
from ..core.numerics.blocks import block_count, block_counts
from ..core.numerics.folding import Fold
from ..core.scaled_array import ScaledArray
from ..core.sharding import fitting
from .inference import inferred_format

Name = tuple[str, ...]

_WRAPPER = "(dynamic_rescale)"


def names_of(paths: Sequence[Name]) -> list[Name]:
    """The paths, without what Flax's boxes and `dynamic_rescale` add to them. The latter's counters are set apart."""
    wrappers = {path[: path.index("skipped_steps")] for path in paths if "skipped_steps" in path}
    wrappers &= {path[: path.index("count")] for path in paths if "count" in path}

    def name_of(path: Name) -> Name:
        name: list[str] = []
        for index, key in enumerate(path[:-1] if path[-1:] == ("value",) else path):
            if path[:index] not in wrappers:
                name.append(key)
            elif key != "inner_state":
                name += [_WRAPPER, key]
        return tuple(name)

    return list(map(name_of, paths))


@dataclasses.dataclass(frozen=True)
class _Leaf:
    index: int  # among the checkpoint's leaves
    path: Name
    shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True)
class Saved:
    """A tensor in a checkpoint. A plain one has one leaf and no format."""

    leaves: tuple[_Leaf, ...]
    shape: tuple[int, ...]
    format: Format | None = None

    @property
    def dtype(self) -> Any:
        return self.leaves[0].dtype

    def assemble(self, arrays: Sequence[Any]) -> Any:
        if self.format is None:
            return arrays[0]
        shapes = _part_shapes(self.format, self.shape)
        return ScaledArray.of(Layout.of(self.format, self.shape), *map(self._part, arrays, shapes))

    def _part(self, leaf: Any, shape: tuple[int, ...]) -> Any:
        if guard.holds_bits(leaf):
            return guard.scale_in(leaf, guard.MATRIX)
        is_folded = self.format is not None and self.format.block and leaf.shape != shape
        return Fold.plan(shape, self.shape).unfold(leaf) if is_folded else leaf


def _part_shapes(format: Format, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Those of the data, the scale and any outer scale."""
    data = (*shape[:-1], block_count(shape[-1], 2)) if format.bits == 4 else shape
    return [data, block_counts(shape, format.block) if format.block else (), ()]


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        import orbax.checkpoint as ocp  # It takes a second to import.

        self._folder, self._checkpointer = _tree_folder(path), ocp.PyTreeCheckpointer()
        self._treedef: Any
        keyed, self._treedef = jax.tree.flatten_with_path(self._checkpointer.metadata(self._folder).item_metadata.tree)
        paths = [tuple(jax.tree_util.keystr((key,), simple=True) for key in keys) for keys, _ in keyed]
        self._leaves = {
            name: _Leaf(index, path, tuple(getattr(x, "shape", None) or ()), getattr(x, "dtype", None))
            for index, (name, path, (_, x)) in enumerate(zip(names_of(paths), paths, keyed, strict=True))
        }
        self._parts: dict[Name, dict[str, _Leaf]] = collections.defaultdict(dict)
        for name, leaf in self._leaves.items():
            if name:  # A tensor called "value" at the top has none.
                self._parts[name[:-1]][name[-1]] = leaf

    def find(self, targets: Mapping[Name, Any]) -> dict[Name, Saved]:
        """Each target's tensor. Only the counters of `dynamic_rescale` may be absent."""
        found = {name: saved for name, target in targets.items() if (saved := self._find(name, target))}
        if missing := [name for name in targets if name not in found and _WRAPPER not in name]:
            raise ValueError(
                f"The checkpoint {self._folder} lacks {_listed(missing)}. It has {_listed(self._leaves)}. "
                "Give a target that is nested as the saved tree was, with only tensors that were saved."
            )
        return found

    def _find(self, name: Name, target: Any) -> Saved | None:
        shape, parts = np.shape(target), self._parts.get((*name, "value")) or self._parts.get(name, {})
        scale_key = next((key for key in parts if key.startswith("scale")), None)
        if name in self._leaves or (scale_key is None and "data" in parts):
            saved = Saved((self._leaves.get(name) or parts["data"],), shape)
        elif "data" in parts and scale_key:
            leaves = tuple(parts[key] for key in ("data", scale_key, "outer_scale") if key in parts)
            saved = Saved(leaves, shape, _saved_format(parts, scale_key, target))
        else:
            return None
        if not _has_shape(saved, target):
            raise ValueError(
                f"{'/'.join(name)} has the shape {shape} in the target, which the checkpoint {self._folder} doesn't "
                f"fit: it has {' and '.join(str(leaf.shape) for leaf in saved.leaves)}. Use the model that was saved."
            )
        return saved

    def read(self, requests: Sequence[tuple[Saved, Any]]) -> list[Any]:
        """The tensors, each with a sharding or else on the host."""
        import orbax.checkpoint as ocp

        def restore_args(leaf: _Leaf, sharding: Any) -> Any:
            if sharding is None or leaf.dtype == np.uint32:  # which may be a key, whose last axis the sharding lacks
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=fitting(sharding, leaf.shape))

        wanted = {leaf.index: restore_args(leaf, sharding) for saved, sharding in requests for leaf in saved.leaves}
        indices = range(self._treedef.num_leaves)
        item = self._treedef.unflatten(0 if index in wanted else ocp.PLACEHOLDER for index in indices)
        args = self._treedef.unflatten(wanted.get(index, ocp.RestoreArgs()) for index in indices)
        arrays = self._treedef.flatten_up_to(
            self._checkpointer.restore(self._folder, args=ocp.args.PyTreeRestore(item, args))
        )
        return [saved.assemble([arrays[leaf.index] for leaf in saved.leaves]) for saved, _ in requests]


def _tree_folder(path: str | os.PathLike[str]) -> Any:
    from etils import epath

    folder = epath.Path(path if "://" in os.fspath(path) else os.path.abspath(os.path.expanduser(path)))
    if not folder.exists():
        raise FileNotFoundError(f"There is no checkpoint at {folder}.")
    if (folder / "_METADATA").exists():
        return folder
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    trees = [child for child in children if (child / "_METADATA").exists()]
    if len(trees) != 1:
        inside = ", ".join(child.name for child in (trees or children)[:8]) or "nothing"
        raise ValueError(f"{folder} is not one Orbax checkpoint: it holds {inside}. Name the step or item to read.")
    return trees[0]


def _listed(names: Iterable[Name]) -> str:
    texts = ["/".join(name) for name in names]
    return ", ".join(texts[:5]) + (f" and {len(texts) - 5} more" if len(texts) > 5 else "")


def _has_shape(saved: Saved, target: Any) -> bool:
    shapes = [leaf.shape for leaf in saved.leaves]
    if saved.format is None:
        is_key = hasattr(target, "dtype") and jax.dtypes.issubdtype(target.dtype, jax.dtypes.prng_key)
        return saved.shape in (shapes[0], shapes[0][:-1] if is_key else None)
    if not saved.format.block:
        return shapes[0] == saved.shape
    return all(
        wanted in (shape, Fold.plan(wanted, saved.shape).unfolded_shape(shape))
        for shape, wanted in zip(shapes[:2], _part_shapes(saved.format, saved.shape), strict=False)
    )


def _saved_format(parts: Mapping[str, _Leaf], scale_key: str, target: Any) -> Format:
    if not names_its_format(scale_key, {name: leaf.dtype for name, leaf in parts.items()}):
        return inferred_format(parts, parts["data"].path, target)
    block_size, grid, signed = read_scale_key(scale_key)
    scale = "e4m3" if "outer_scale" in parts else None
    return Format(grid or parts["data"].dtype, block_size, scale=scale, signed=signed)
