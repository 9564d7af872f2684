"""Leafwise functions that see a `ScaledArray` as one float32 leaf. JAX's own refuse arithmetic on one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import optax

from .core.moment import asarray

__all__ = ["leaves", "map", "norm"]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """`jax.tree.map` on dequantized values. Each tree may be scaled or plain, and the result holds what `f` returns.

    average = st.tree.map(lambda old, new: 0.99 * old + 0.01 * new, average, state.params)
    """
    return jax.tree.map(f, asarray(tree), *asarray(rest), is_leaf=is_leaf)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """`jax.tree.leaves`, with one float32 array for each `ScaledArray`."""
    return jax.tree.leaves(asarray(tree), is_leaf=is_leaf)


def norm(tree: Any, ord: int | float | str | None = None, squared: bool = False) -> jax.Array:
    """`optax.tree.norm` of the dequantized values: by default the L2 norm of all entries together."""
    return optax.tree.norm(asarray(tree), ord, squared)
