"""Creates narrow parameters and optimizer state, sharded like the parameters, without a float32 copy of it all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from ..core import markers, storage
from ..core.paths import path_of
from ..core.policy import Policy
from ..core.scaled_array import is_scaled
from ..core.sharding import leaf_sharding, mesh_sharding
from ..transform.label.flow import keeps_values
from ..transform.program import Node
from ..transform.trace import flatten
from .moments import Slot, map_state


def store_params(params: Any, policy: Policy) -> Any:
    """Float parameters in the policy's format, one leaf at a time."""
    policy.check_overrides(
        [path_of(keys) for keys, _ in jax.tree.leaves_with_path(params, is_leaf=is_scaled)],
        "parameter (for a layer without parameters, use st.policy_scope)",
    )

    def convert(keys: Any, leaf: Any) -> Any:
        if not storage.is_float(leaf) and not isinstance(leaf, float):
            return leaf
        return storage.convert(leaf, policy.at(path_of(keys)).params)

    return jax.tree.map_with_path(convert, params, is_leaf=is_scaled)


def init_narrow(init: Callable[[Any], Any], params: Any, policy: Policy) -> Any:
    """An optimizer's initial state, with its moments narrow."""
    params = storage.asarray(params)
    traced, shapes = jax.make_jaxpr(lambda: init(params), return_shape=True)()
    starts_at_zero = jax.tree.unflatten(jax.tree.structure(shapes), _zero_outputs(traced))

    def convert(slot: Slot, leaf: Any, is_zero: Any) -> Any:
        # Another type is the optimizer's own choice, such as Adam's `mu_dtype`.
        if slot.order is None or getattr(leaf, "dtype", None) != jnp.float32:
            return leaf
        formats = policy.at(slot.parameter)
        format = formats.first_moment if slot.order == 1 else formats.second_moment
        # XLA would measure a tensor of zeros at compile time, at seconds per million entries.
        shortcut = is_zero and not markers.inside_autoscale()
        return storage.zeros_like(leaf, format) if shortcut else storage.convert(leaf, format)

    return map_state(convert, init(params), starts_at_zero)


def _zero_outputs(jaxpr: Any) -> list[bool]:
    program = flatten(jaxpr)
    zeros: set[Node] = set()
    for step in program.steps:
        if keeps_values(step) and step.name != "gather" and (step.inputs[0] in zeros or step.inputs[0].is_zero):
            zeros.update(step.outputs)
    return [node in zeros for node in program.outputs]


def create_like(init: Callable[[Any], Any], params: Any) -> Any:
    """`init(params)` as one compiled program, in which XLA makes each moment narrow from the start."""
    leaves = jax.tree.leaves_with_path(params, is_leaf=is_scaled)
    if markers.inside_autoscale():
        return init(params)
    sharded = {(path_of(keys), leaf.shape): sharding for keys, leaf in leaves if (sharding := mesh_sharding(leaf))}
    if not sharded:
        return jax.jit(init)(params)
    replicated = NamedSharding(next(iter(sharded.values())).mesh, jax.P())

    def sharding_of(keys: Any, leaf: Any) -> Any:
        # Optax builds its state from copies of the parameter tree, so a leaf's path ends in its parameter's.
        path = path_of(keys)
        suffixes = ((path[start:], leaf.shape) for start in range(len(path) + 1))
        return leaf_sharding(leaf, next((sharded[key] for key in suffixes if key in sharded), replicated))

    shardings = jax.tree.map_with_path(sharding_of, jax.eval_shape(init, params), is_leaf=is_scaled)
    return jax.jit(init, out_shardings=shardings)(params)


def counter_like(params: Any, start: Any = 0) -> jax.Array:
    """An int32 step count, replicated over the parameters' mesh."""
    count = jnp.array(start, jnp.int32)
    sharding = next(filter(None, map(mesh_sharding, jax.tree.leaves(params))), None)
    return count if sharding is None else jax.device_put(count, NamedSharding(sharding.mesh, jax.P()))
