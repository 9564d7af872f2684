"""Lets a transformed function take NNX objects and change them, as NNX's own transforms do."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from ..core.storage import register_state

register_state(nnx.Pytree)


@dataclasses.dataclass(frozen=True)
class _Key:
    """Reads as a path in `nnx.state(model)` does, without the object's index that comes first."""

    path: tuple[Any, ...]

    def __str__(self) -> str:
        return "/".join(map(str, self.path[1:]))


@register_state
@jax.tree_util.register_pytree_with_keys_class
class _Variables:
    """The variables of all the objects among the arguments."""

    def __init__(self, by_path: dict[tuple[Any, ...], Any]) -> None:
        self.by_path = by_path

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(_Key(path), x) for path, x in self.by_path.items()], tuple(self.by_path)

    @classmethod
    def tree_unflatten(cls, paths: Any, children: Any) -> _Variables:
        return cls(dict(zip(paths, children, strict=True)))


def _is_object(x: Any) -> bool:
    return isinstance(x, nnx.Pytree)


def has_objects(tree: Any) -> bool:
    return any(map(_is_object, jax.tree.leaves(tree, is_leaf=_is_object)))


def call_with_objects(run: Callable[..., Any], fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `run(fn, args, kwargs)` on the objects' variables, then writes back the ones that `fn` changed."""
    leaves, treedef = jax.tree.flatten((args, kwargs), is_leaf=_is_object)
    objects = [leaf for leaf in leaves if _is_object(leaf)]
    graphdef, state = nnx.split(objects)
    hollow = jax.tree.unflatten(treedef, [_Slot() if _is_object(leaf) else leaf for leaf in leaves])

    def pure(variables: _Variables, *args: Any, **kwargs: Any) -> tuple[Any, _Variables]:
        before = {path: jax.tree.leaves(variable) for path, variable in variables.by_path.items()}
        copies = nnx.merge(graphdef, nnx.from_flat_state(variables.by_path))
        remaining = iter(copies)
        args, kwargs = jax.tree.map(lambda x: next(remaining) if isinstance(x, _Slot) else x, (args, kwargs))
        result = fn(*args, **kwargs)
        after = dict(nnx.to_flat_state(nnx.state(copies)))
        return result, _Variables({path: x for path, x in after.items() if _changed(before.get(path), x)})

    result, changed = run(pure, (_Variables(dict(nnx.to_flat_state(state))), *hollow[0]), hollow[1])
    if changed.by_path:
        nnx.update(objects, nnx.from_flat_state(changed.by_path))
    return result


class _Slot:
    """Where an object stood among the arguments."""


def _changed(before: list[Any] | None, variable: Any) -> bool:
    return before is None or list(map(id, before)) != list(map(id, jax.tree.leaves(variable)))
