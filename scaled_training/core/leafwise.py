"""Guards a `ScaledArray` against arithmetic on its leaves, which are its data and its scale.

Released programs and saved states need those leaves to be plain arrays, so they can't refuse anything themselves.
What is left is to see who takes the array apart.
"""

from __future__ import annotations

import enum
import inspect
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .layout import PLAIN, Layout
from .numerics import noise, rounding, scaling
from .xla.mesh import varying_axes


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


def flatten(x: Any, frame: FrameType | None) -> tuple[Any, Any]:
    """A `ScaledArray`'s leaves and static part, as the code in this frame should have them."""
    caller = _caller(frame)
    if caller not in (Caller.OTHER, Caller.MAP) and _is_array(x.data) and _holds_floats(x.scale):
        return [x.astype(jnp.float32)], _Widened(x, caller)
    return tuple(x.parts().values()), _Mapped(x) if caller is Caller.MAP else x.layout


def _caller(frame: FrameType | None) -> Caller:
    is_map = False
    while frame is not None and frame.f_code.co_filename in _TREE_FILES:
        is_map, frame = is_map or frame.f_code is jax.tree_util.tree_map.__code__, frame.f_back
    if frame is None:
        return Caller.OTHER
    if frame.f_code in _OPTAX:
        return _OPTAX[frame.f_code]
    return Caller.MAP if is_map and not frame.f_globals.get("__name__", "").startswith(_TRUSTED) else Caller.OTHER


class _Mapped:
    """A layout that remembers its array, for as long as one `jax.tree.map` takes."""

    def __init__(self, old: Any) -> None:
        self.old = old

    def __eq__(self, other: object) -> bool:
        layout = other.old.layout if isinstance(other, _Mapped) else other
        return isinstance(layout, Layout) and self.old.layout.like(layout) == layout

    def __hash__(self) -> int:
        return hash(self.old.block_size)

    def __repr__(self) -> str:
        return repr(self.old.layout)

    def rebuild(self, *parts: Any) -> Any:
        """With a spoiled scale, reading the array raises. In a trace that isn't known yet, so it reads as NaN."""
        new = self.old.of(self.old.layout, *parts)
        is_alike = _is_array(new.data) and _is_array(self.old.data) and new.data.shape == self.old.data.shape
        spoiled = is_alike and _is_spoiled(self.old.scale, new.scale)
        if isinstance(spoiled, jax.core.Tracer):
            new.scale = jnp.where(spoiled, np.nan, new.scale)
        elif spoiled:
            new.layout = new.layout._replace(spoiled=True)
        return new


class _Widened:
    """Stands for the layout while Optax works on the true values. A tree is held as `old` was, or in float32."""

    def __init__(self, old: Any, caller: Caller) -> None:
        self.old, self.caller = old, caller

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Widened)

    def __hash__(self) -> int:
        return 0

    def rebuild(self, x: jax.Array) -> Any:
        if self.caller is Caller.REDUCTION:
            return x
        if self.caller is Caller.AVERAGE:
            return self.old.of(PLAIN, x, jnp.ones((), jnp.float32))
        seed = noise.step_seed(jnp.sum(rounding.bits_of(x.astype(jnp.float32)), dtype=jnp.int32))
        return self.old.of(self.old.layout, *scaling.narrow(x, self.old.format, seed=seed))


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def _holds_floats(x: Any) -> bool:
    return _is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)


def _is_spoiled(old: Any, new: Any) -> Any:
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
