"""What a traced function's arrays stand for. A stored parameter looks like float32 there, and these tell more.

A view shows one in the 16-bit type that it was made in. The optimizer and the function's results look through it, so
the parameter keeps all the bits that it is stored in.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from ..paths import Path, path_of


class _Shown(NamedTuple):
    array: Any  # kept alive, so that its `id` stays its own
    source: Any
    is_frozen: bool


_shown: contextvars.ContextVar[dict[int, _Shown]] = contextvars.ContextVar("shown")


@contextlib.contextmanager
def tracking() -> Iterator[None]:
    token = _shown.set({})
    try:
        yield
    finally:
        _shown.reset(token)


def view(x: Any, dtype: Any = None, is_frozen: bool = False) -> Any:
    array = x if dtype is None else x.astype(dtype)
    _shown.get()[id(array)] = _Shown(array, x, is_frozen)
    return array


def _about(x: Any) -> _Shown:
    return _shown.get({}).get(id(x)) or _Shown(x, x, False)


def source(x: Any) -> Any:
    """What x is a view of, or else x."""
    return _about(x).source


def view_like(new: Any, old: Any) -> Any:
    return new if source(old) is old else view(new, old.dtype, _about(old).is_frozen)


def frozen_paths(tree: Any) -> set[Path]:
    return {path_of(keys) for keys, x in jax.tree.leaves_with_path(tree) if _about(x).is_frozen}
