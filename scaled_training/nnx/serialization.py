"""`flax.serialization` for trees that hold an `nnx.State` or a graphdef, neither of which it knows."""

from __future__ import annotations

from typing import Any

import jax
from flax import serialization

from ..core.guard import is_key
from ..core.paths import path_of
from ..core.scaled_array import is_scaled


def serialize_by_path(cls: type) -> None:
    """Makes a pytree type's state dict a flat one, from each leaf's path to the leaf."""
    serialization.register_serialization_state(cls, _save, _restore, override=True)


def _by_path(tree: Any) -> dict[str, Any]:
    return {
        "/".join(path_of(keys)): jax.random.key_data(leaf) if is_key(leaf) else leaf
        for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_scaled)
    }


def _save(tree: Any) -> dict[str, Any]:
    return serialization.to_state_dict(_by_path(tree))


def _restore(target: Any, state: dict[str, Any]) -> Any:
    expected = _by_path(target)
    if differing := sorted(expected.keys() ^ state.keys()):
        raise ValueError(
            f"Only one of the saved state and the target has {', '.join(differing[:5])}. "
            "Restore into a state made with the same model and optimizer."
        )
    restored = serialization.from_state_dict(expected, state)

    def restore(keys: Any, old: Any) -> Any:
        new = restored["/".join(path_of(keys))]
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key(old) else new

    return jax.tree.map_with_path(restore, target, is_leaf=is_scaled)
