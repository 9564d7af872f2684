"""Adds updates to low-precision parameters, so that small ones are not lost."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..core import storage
from ..core.numerics import noise
from ..core.scaled_array import dequantized_cheaply, is_scaled
from ..core.storage import has_16_bits
from ..core.tracing.markers import mark_rounded_update, policy_scope
from ..core.xla import scheduling


def apply_updates(params: Any, updates: Any, *, step: jax.typing.ArrayLike) -> Any:
    """Adds updates to parameters. Scaled ones keep their format, and round stochastically so that no update is lost.

    Args:
      params: a tree of `ScaledArray`s and plain arrays.
      updates: a tree of the same shape.
      step: seeds the rounding, so it must differ from one call to the next.
    """
    return add_updates(params, updates, step, skip=False)[0]


@policy_scope("fp32")
def add_updates(params: Any, updates: Any, step: jax.typing.ArrayLike, skip: Any) -> tuple[Any, Any]:
    """Returns the new parameters, and the last large one. Large ones take turns, to share one float32 buffer."""
    seeds, last_large = noise.seeds(step, "params"), None

    def add(param: Any, update: Any) -> Any:
        nonlocal last_large
        if param is None or update is None or (is_scaled(param) and param.frozen):
            return param
        if not storage.is_float(param):
            return optax.apply_updates(param, update)
        new, seed = dequantized_cheaply(param) + dequantized_cheaply(update), next(seeds)
        is_large = param.size > scheduling.LARGE
        stored = storage.store(storage.after_storing(new, last_large) if is_large else new, param, seed, skip)
        last_large = stored if is_large else last_large
        return stored

    return jax.tree.map(add, params, updates, is_leaf=lambda x: x is None or is_scaled(x)), last_large


@policy_scope("fp32")
def to_stored_values(updates: Any, params: Any, step: jax.Array) -> Any:
    """For each 16-bit parameter, the update that takes it to its stochastically rounded new value.

    That update has the parameter's type, and adding it is exact unless it is larger than the parameter.
    """
    if not any(map(has_16_bits, jax.tree.leaves(params, is_leaf=is_scaled))):
        return updates
    seeds = noise.seeds(step, "updates")

    def rounded(update: Any, param: Any) -> Any:
        if update is None or not has_16_bits(param):
            return update
        old = jnp.asarray(param, jnp.float32)
        new = storage.round_stochastically(old + update, next(seeds), param.dtype)
        return mark_rounded_update(jnp.where(update == 0, 0, new - old).astype(param.dtype))

    return jax.tree.map(rounded, updates, params, is_leaf=lambda x: x is None)
