"""Finds the parameter that each leaf of an optimizer's state belongs to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding

from ..core.paths import path_of
from ..core.scaled_array import is_quantized
from ..core.sharding import leaf_sharding


def map_with_owners(fn: Callable[[Any, Any], Any], state: Any, params: Any) -> Any:
    """`fn(leaf, parameter)` over a state's arrays and `ScaledArray`s. The parameter is None for a count or the like.

    Optax builds its state from copies of the parameter tree, so a leaf has its parameter's shape, and its path ends in
    the parameter's. An NNX parameter is given as its variable.
    """
    keyed = jax.tree.leaves_with_path(params, is_leaf=lambda x: is_quantized(x) or isinstance(x, nnx.Variable))
    owners = {(path_of(keys), x.shape): x for keys, x in keyed if hasattr(x, "shape")}

    def visit(keys: Any, leaf: Any) -> Any:
        path = path_of(keys)
        endings = [(path[start:], leaf.shape) for start in range(len(path) + 1)]
        return fn(leaf, next((owners[ending] for ending in endings if ending in owners), None))

    return jax.tree.map_with_path(visit, state, is_leaf=is_quantized)


def shardings_like(state: Any, params: Any, sharding_of: Callable[[Any], Any], mesh: Any) -> Any:
    """For each leaf, the sharding of its parameter, if it has both. The others are replicated."""

    def for_leaf(leaf: Any, parameter: Any) -> Any:
        sharding = None if parameter is None else sharding_of(parameter)
        return leaf_sharding(leaf, sharding or NamedSharding(mesh, jax.P()))

    return map_with_owners(for_leaf, state, params)
