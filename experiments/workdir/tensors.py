"""Stable names for the tensors of a state, shared by checkpoints, logs and the parameter overview."""

from typing import Any

import jax
import jax.numpy as jnp
from clu import parameter_overview
from flax import serialization
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

import scaled_training as st

PyTree = Any
TensorPath = tuple[str | int, ...]

_E8M0_BIAS, _E8M0_NAN = 127, 255  # A block's scale is one byte of exponent.


def is_scaled(x: Any) -> bool:
    return isinstance(x, st.ScaledArray)


def tensors(tree: PyTree) -> dict[TensorPath, Any]:
    """The arrays and `ScaledArray`s of a tree by path, in the order of its leaves."""
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_scaled)}


def path_of(keys: Any) -> TensorPath:
    """NNX variables and Flax's partitioning boxes add a `.value` that says nothing."""
    return tuple(_plain(key) for key in keys if key != GetAttrKey("value"))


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


def parts_of(tensor: Any) -> dict[str, Any]:
    """The plain arrays that hold a tensor: its `data`, and any `scale` and `outer_scale`."""
    return serialization.to_state_dict(tensor) if is_scaled(tensor) else {"data": tensor}


def describe(tree: PyTree) -> dict[str, dict[str, Any]]:
    """For a checkpoint's manifest: what it takes to read each tensor without the model."""

    def entry(path: TensorPath, tensor: Any) -> dict[str, Any]:
        arrays = {name: f"{x.dtype}{list(x.shape)}" for name, x in parts_of(tensor).items()}
        format = _format_fields(tensor.format) if is_scaled(tensor) else None
        return {"path": path, "shape": tensor.shape, "dtype": str(tensor.dtype), "format": format, "arrays": arrays}

    return {name_of(path): entry(path, tensor) for path, tensor in tensors(tree).items()}


def _format_fields(format: st.Format) -> dict[str, Any]:
    return {"dtype": format.dtype.name, "block_size": format.block_size, "scale": format.scale, "signed": format.signed}


def log2_scales(tree: PyTree) -> dict[str, int]:
    """The exponent of each tensor's scale, or of its largest block scale. Tensors that are all zero have none."""
    parts = {name_of(path): parts_of(leaf) for path, leaf in tensors(tree).items() if is_scaled(leaf)}
    exponents = jax.device_get(_exponents({name: x.get("outer_scale", x["scale"]) for name, x in parts.items()}))
    return {name: round(float(exponents[name])) for name in parts if exponents[name] > -125.5}


@jax.jit
def _exponents(scales: dict[str, jax.Array]) -> dict[str, jax.Array]:
    def largest(scale: jax.Array) -> jax.Array:
        if scale.dtype == jnp.uint8:
            return jnp.max(scale, where=scale != _E8M0_NAN, initial=0).astype(jnp.float32) - _E8M0_BIAS
        return jnp.log2(jnp.max(scale, where=jnp.isfinite(scale), initial=0))

    return jax.tree.map(largest, scales)


def overview(params: PyTree) -> str:
    """A table of the parameters as they are stored."""
    stored = {
        name_of(path): jax.ShapeDtypeStruct(leaf.shape, leaf.format.dtype) if is_scaled(leaf) else leaf
        for path, leaf in tensors(params).items()
    }
    return parameter_overview.get_parameter_overview(stored, include_stats=False)
