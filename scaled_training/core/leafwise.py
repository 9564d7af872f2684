"""Guards a `ScaledArray` against arithmetic on its leaves, which are its data and its scale.

Released programs and saved states need those leaves to be plain arrays, so they can't refuse anything themselves.
What is left is to see who takes the array apart.
"""

from __future__ import annotations

import enum
import inspect
import sys
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .mesh import varying_axes


class Caller(enum.Enum):
    OTHER = enum.auto()
    MAP = enum.auto()  # `jax.tree.map`, with a function that may do anything
    REDUCTION = enum.auto()  # Optax's arithmetic on trees, for a number
    ARITHMETIC = enum.auto()  # the same, for a tree
    AVERAGE = enum.auto()  # the same, for a tree whose small changes must add up


def _codes(module: Any, names: str) -> list[Any]:
    return [inspect.unwrap(getattr(module, name)).__code__ for name in names.split() if hasattr(module, name)]


_TREE_FILES = {jax.tree.map.__code__.co_filename, jax.tree_util.tree_map.__code__.co_filename}
_OPTAX = {
    **dict.fromkeys(_codes(optax.tree, "norm sum max min vdot"), Caller.REDUCTION),
    **dict.fromkeys(_codes(optax.tree, "add sub mul div scale add_scale clip"), Caller.ARITHMETIC),
    **dict.fromkeys(_codes(optax, "apply_updates"), Caller.ARITHMETIC),
    **dict.fromkeys(_codes(optax, "incremental_update"), Caller.AVERAGE),
}
_TRUSTED = ("flax.", "jax.", "orbax.", "scaled_training.")


def caller() -> Caller:
    """Who is flattening a `ScaledArray`. Call it from the method that JAX calls."""
    frame: FrameType | None = sys._getframe(1).f_back
    is_map = False
    while frame is not None and frame.f_code.co_filename in _TREE_FILES:
        is_map, frame = is_map or frame.f_code is jax.tree_util.tree_map.__code__, frame.f_back
    if frame is None:
        return Caller.OTHER
    if frame.f_code in _OPTAX:
        return _OPTAX[frame.f_code]
    return Caller.MAP if is_map and not frame.f_globals.get("__name__", "").startswith(_TRUSTED) else Caller.OTHER


def is_spoiled(old: Any, new: Any) -> Any:
    """Whether a map has made a scale that was a power of two into something else. Moving and choosing never do."""
    if new is old or not all(isinstance(x, jax.Array) and x.dtype == jnp.float32 for x in (old, new)):
        return False
    if any(isinstance(x, jax.core.Tracer) for x in (old, new)) and varying_axes(old) != varying_axes(new):
        return False
    if not all(isinstance(x, jax.core.Tracer) or (x.is_fully_addressable and not x.is_deleted()) for x in (old, new)):
        return False
    return _is_power_of_two(old) & ~_is_power_of_two(new)


def _is_power_of_two(x: Any) -> Any:
    """Or zero. An average of equal scales may be off by a few of float32's steps."""
    if not isinstance(x, jax.core.Tracer):
        with jax.transfer_guard("allow"):
            x = np.asarray(x)
    return ((x >= 0) & ((x.view(np.uint32) + np.uint32(4)) & 0x7FFFFF <= 8)).all()
