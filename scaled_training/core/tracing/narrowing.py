"""Lets a traced function ask for a result to leave `autoscale` quantized, though its argument was plain.

Inside, a train state can't tell a stored parameter from one that was replaced by a float32 array.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax

from ..scaled_array import is_scaled

Store = Callable[[Any], Any]

# By each array's `id`. The array is kept, so that the `id` stays its own.
_requests: contextvars.ContextVar[dict[int, tuple[Any, Store]]] = contextvars.ContextVar("requests")


def request(x: Any, store: Store) -> Any:
    """x. If the function returns it, it goes through `store`, as a plain array or as a `ScaledArray`."""
    _requests.get({})[id(x)] = x, store
    return x


class Requests:
    """The requests of one call."""

    def __init__(self) -> None:
        self._stores: dict[int, Store] = {}  # by the index among the result's leaves

    def recording(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn, updated=())
        def recorded(*args: Any, **kwargs: Any) -> Any:
            requests: dict[int, tuple[Any, Store]] = {}
            token = _requests.set(requests)
            try:
                result = fn(*args, **kwargs)
            finally:
                _requests.reset(token)
            leaves = jax.tree.leaves(result, is_leaf=is_scaled)
            self._stores = {index: requests[id(x)][1] for index, x in enumerate(leaves) if id(x) in requests}
            return result

        return recorded

    def honoured(self, result: Any) -> Any:
        leaves, treedef = jax.tree.flatten(result, is_leaf=is_scaled)
        for index, store in self._stores.items():
            leaves[index] = store(leaves[index])
        return jax.tree.unflatten(treedef, leaves)
