"""Inside `autoscale` a `ScaledArray` looks like float32. This module remembers which tracers stand for one.

A model that refuses float32 is shown a view: the parameter, cast to the 16-bit type that it was made in. The optimizer
and the function's results use the view's source, so that the parameter loses none of its stored bits.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from ..layout import Layout
from ..paths import Path, path_of
from ..scaled_array import is_scaled
from .markers import inside_autoscale


class _Shown(NamedTuple):
    array: Any  # kept alive, so that its `id` stays its own
    source: Any
    layout: Layout | None  # if it stands for a `ScaledArray`


_shown: contextvars.ContextVar[dict[int, _Shown]] = contextvars.ContextVar("shown")
# Part of `jit`'s cache key, so that a trace that has asked for it is not reused where it differs.
_trains_scaled = jax.make_user_context(False)


@contextlib.contextmanager
def tracking(trains_scaled: bool) -> Iterator[None]:
    """`trains_scaled` says whether the parameters that the traced function trains are `ScaledArray`s."""
    token = _shown.set({})
    try:
        with _trains_scaled(trains_scaled):
            yield
    finally:
        _shown.reset(token)


def view(x: Any, dtype: Any = None, layout: Layout | None = None) -> Any:
    array = x if dtype is None else x.astype(dtype)
    _shown.get()[id(array)] = _Shown(array, x, layout)
    return array


def _about(x: Any) -> _Shown:
    return _shown.get({}).get(id(x)) or _Shown(x, x, None)


def source(x: Any) -> Any:
    """What x is a view of, or else x."""
    return _about(x).source


def view_like(new: Any, old: Any) -> Any:
    return new if source(old) is old else view(new, old.dtype, _about(old).layout)


def frozen_paths(tree: Any) -> set[Path]:
    layouts = {path_of(keys): _about(x).layout for keys, x in jax.tree.leaves_with_path(tree)}
    return {path for path, layout in layouts.items() if layout is not None and layout.frozen}


def holds_scaled(tree: Any) -> bool:
    """Whether a tree of parameters or moments holds `ScaledArray`s, or inside `autoscale`, stands for one that does."""
    leaves = jax.tree.leaves(tree, is_leaf=is_scaled)
    if any(map(is_scaled, leaves)) or not inside_autoscale():
        return any(map(is_scaled, leaves))
    arguments = [_about(x) for x in leaves if id(x) in _shown.get({})]
    return any(shown.layout is not None for shown in arguments) if arguments else bool(_trains_scaled.value)
