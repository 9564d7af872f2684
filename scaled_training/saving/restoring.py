"""`restore`: reads an Orbax checkpoint into a tree that holds its tensors in another way."""

from __future__ import annotations

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core import storage
from ..core.earlier_releases import with_unit_scale
from ..core.guard import is_key
from ..core.moment import is_moment
from ..core.numerics.measuring import measure
from ..core.scaled_array import ScaledArray, dequantized, is_quantized, is_scaled
from ..core.sharding import fitting
from .orbax_tensors import Checkpoint, Name, Saved, names_of


def restore(path: str | os.PathLike[str], target: Any) -> Any:
    """Reads an Orbax checkpoint into `target`'s form and shardings.

        state = state.replace(params=st.restore("pretrained/params", state.params))

    The checkpoint may hold plain arrays, or the `ScaledArray`s of any policy and release. A tensor that is in its
    target's format keeps its bits. The others are rounded to nearest, one at a time, so a float32 model is never whole
    in memory. A plain optimizer's state fits the same optimizer under `dynamic_rescale`, and the reverse.

    Args:
      path: the checkpoint's folder, or that of one step of a `CheckpointManager`.
      target: a pytree, concrete or from `jax.eval_shape`. It is not changed. Each of its tensors must be in the
        checkpoint, which may hold others too.
    """
    checkpoint = Checkpoint(path)
    keyed, treedef = jax.tree.flatten_with_path(target, is_leaf=is_quantized)
    paths = [tuple(jax.tree_util.keystr((key,), simple=True) for key in keys) for keys, _ in keyed]
    leaves = dict(zip(names_of(paths), (leaf for _, leaf in keyed), strict=True))
    tensors = {name: leaf for name, leaf in leaves.items() if hasattr(leaf, "dtype") or isinstance(leaf, int | float)}
    saved = checkpoint.find(tensors)

    # Each read has a fixed cost, so those that take no more memory than their results are made together.
    alike = [name for name in saved if _is_alike(saved[name], tensors[name])]
    for names in [alike, *([name] for name in sorted(saved.keys() - alike))]:  # in one order on every host
        values = checkpoint.read([(saved[name], _sharding(tensors[name])) for name in names])
        for name, value in zip(names, values, strict=True):
            _check_fits(name, value, tensors[name])
            leaves[name] = jax.block_until_ready(_held_like(value, tensors[name]))
    for name in sorted(tensors.keys() - saved.keys()):  # the counters that `dynamic_rescale` adds
        leaves[name] = _held_like(np.int32(0), tensors[name])
    return jax.tree.unflatten(treedef, leaves.values())


def _is_alike(saved: Saved, target: Any) -> bool:
    if is_quantized(target):
        return saved.format == target.format
    return saved.format is None and getattr(target, "dtype", saved.dtype) == saved.dtype


def _sharding(target: Any) -> Any:
    """Where a tensor's data is to go. None leaves that to the first computation that reads it, as for a new array."""
    data = jax.tree.leaves(target.data)[0] if is_quantized(target) else target
    sharding = getattr(data, "sharding", None) if getattr(data, "committed", True) else None
    if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()  # `eval_shape` knows the mesh's axes, but not its devices
        return None if mesh.empty else sharding.update(mesh=mesh)
    return sharding


def _check_fits(name: Name, value: Any, target: Any) -> None:
    """A cast may round a float. One that would truncate, wrap or overflow a value is refused."""
    saved, wanted = (x.dtype if hasattr(x, "dtype") else np.dtype(type(x)) for x in (value, target))
    if saved == wanted or jax.dtypes.issubdtype(wanted, jax.dtypes.prng_key):
        return
    if _kind(wanted) < _kind(saved):
        problem = "can't hold its values"
    elif not is_quantized(target) and _overflows(value, wanted):
        problem = "is too small for some of its values"
    else:
        return
    raise ValueError(
        f"{'/'.join(name)} is {saved} in the checkpoint, and the target's {wanted} {problem}. "
        f"Give a target of type {saved}, and convert the result yourself."
    )


def _kind(dtype: Any) -> int:
    """Booleans, integers, floats and complex numbers each hold the kinds before them."""
    return sum(jnp.issubdtype(dtype, kind) for kind in (jnp.number, jnp.inexact, jnp.complexfloating))


def _overflows(value: Any, dtype: Any) -> bool:
    value = value if hasattr(value, "dtype") else np.asarray(value)
    if not value.size or not jnp.issubdtype(dtype, jnp.number):
        return False
    limits = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.inexact) else jnp.iinfo(dtype)
    if jnp.issubdtype(value.dtype, jnp.inexact):
        return float(measure(jnp.abs(dequantized(value)))) > float(limits.max)
    return int(value.min()) < float(limits.min) or int(value.max()) > float(limits.max)


def _held_like(value: Any, target: Any) -> Any:
    if isinstance(target, int | float):
        return type(target)(value)
    if isinstance(target, np.ndarray | np.generic):
        return np.asarray(value).astype(target.dtype)
    if is_moment(target):
        value = target.holding(value)
    elif is_scaled(target):
        parts = storage.in_format(value, target.format, like=target.layout).parts()
        value = ScaledArray.of(target.layout, **with_unit_scale(target.layout, parts))
    elif not jax.dtypes.issubdtype(target.dtype, jax.dtypes.prng_key):
        value = jnp.asarray(value).astype(target.dtype)
    else:
        value = jax.random.wrap_key_data(jax.random.key_data(value) if is_key(value) else value, impl=target.dtype)
    return jax.tree.map(_placed_like, value, target)


def _placed_like(x: Any, target: Any) -> jax.Array:
    sharding = _sharding(target)
    return jax.device_put(x, sharding and fitting(sharding, x.shape))
