"""Stable names for the tensors of a state, shared by checkpoints, logs and the parameter overview."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from clu import parameter_overview
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from scaled_training.core.numerics import scaling
from scaled_training.core.scaled_array import is_scaled

from ..tasks.task import PyTree
from ..training.state import State

TensorPath = tuple[str | int, ...]


def tensors(tree: PyTree) -> dict[TensorPath, Any]:
    """The arrays and `ScaledArray`s of a tree by path, in the order of its leaves."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_scaled)
    # NNX variables and Flax's partitioning boxes add a `.value` that says nothing.
    return {tuple(_plain(key) for key in path if key != GetAttrKey("value")): leaf for path, leaf in leaves}


def with_tensors(tree: PyTree, leaves: list[Any]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf=is_scaled), leaves)


def name_of(path: TensorPath) -> str:
    return "/".join(map(str, path))


def _plain(key: Any) -> str | int:
    if isinstance(key, DictKey):
        return key.key if isinstance(key.key, int) else str(key.key)
    if isinstance(key, SequenceKey):
        return key.idx
    return key.name if isinstance(key, GetAttrKey) else key.key


def log2_scales(state: State) -> dict[str, int]:
    """The exponent of each tensor's scale, or of its largest block scale. Tensors that are all zero have none."""
    scales = {name_of(path): _top_scale(leaf) for path, leaf in tensors(state.arrays()).items() if is_scaled(leaf)}
    largest = jax.device_get(_largest(scales))
    return {name: round(math.log2(largest[name])) for name in scales if largest[name] > 2.0**-126}


def _top_scale(leaf: Any) -> jax.Array:
    return leaf.raw_scale if leaf.outer_scale is None else leaf.outer_scale


@jax.jit
def _largest(scales: dict[str, jax.Array]) -> dict[str, jax.Array]:
    values = {name: scaling.unpack_scale(scale) for name, scale in scales.items()}
    return {name: jnp.max(x, where=jnp.isfinite(x), initial=0) for name, x in values.items()}


def overview(state: State) -> str:
    """A table of the parameters as they are stored."""
    stored = {
        name_of(path): jax.ShapeDtypeStruct(leaf.shape, leaf.format.dtype) if is_scaled(leaf) else leaf
        for path, leaf in tensors(state.train.params).items()
    }
    table = parameter_overview.get_parameter_overview(stored, include_stats=False)
    return f"{table}\nParameters and optimizer state: {state.bytes_per_param():.2f} bytes per parameter"
