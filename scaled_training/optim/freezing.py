"""Keeps frozen parameters from an optimizer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import jax
import optax

from ..core.paths import Path, path_of
from ..core.scaled_array import is_scaled
from .transform import DynamicRescale, Proposal, from_parts


def freeze(tx: DynamicRescale, frozen: Collection[Path]) -> DynamicRescale:
    """`tx` on the other parameters. As under `optax.masked`, its trees hold a `MaskedNode` for each frozen one."""

    def replaced(make: Callable[[Any], Any], tree: Any) -> Any:
        def is_leaf(x: Any) -> bool:
            return x is None or is_scaled(x) or isinstance(x, optax.MaskedNode)

        return jax.tree.map_with_path(lambda keys, x: make(x) if path_of(keys) in frozen else x, tree, is_leaf=is_leaf)

    def hidden(tree: Any) -> Any:
        return replaced(lambda _: optax.MaskedNode(), tree)

    def init(params: Any) -> Any:
        try:
            return tx.init(hidden(params))
        except AttributeError as error:
            error.add_note(
                "The optimizer sees a frozen parameter as an optax.MaskedNode. Make masks with jax.tree.map."
            )
            raise

    def propose(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Proposal:
        proposal = tx.propose(hidden(updates), state, hidden(params), **extra_args)
        return proposal._replace(updates=replaced(lambda _: None, proposal.updates))

    if not frozen:
        return tx
    partial = from_parts(init, propose, tx.policy)
    partial.frozen = frozen
    return partial
