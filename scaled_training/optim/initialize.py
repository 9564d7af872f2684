"""Creates an optimizer's state, sharded like the parameters, without a float32 copy of it all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ..core.moment import POLICY_TAG, is_moment
from ..core.policy import Policy
from ..core.scaled_array import is_quantized
from ..core.sharding import any_mesh_sharding, mesh_sharding, replicated_like
from ..core.tracing import markers
from ..transform.program import Node
from ..transform.registry import Trait
from ..transform.trace import flatten
from .formats import Form
from .moment_storage import MomentStorage
from .moments import Slot, map_state
from .owners import shardings_like


def initial_state(tx: optax.GradientTransformation, params: Any, moments: MomentStorage) -> Any:
    """An optimizer's initial state for float32 parameters, with its moments in their formats."""
    traced, shapes = jax.make_jaxpr(lambda: tx.init(params), return_shape=True)()
    are_zero = jax.tree.unflatten(jax.tree.structure(shapes), _zero_outputs(traced))

    def convert(slot: Slot, leaf: Any, is_zero: Any) -> Any:
        return moments.create(slot, jnp.asarray(leaf), is_zero) if moments.is_ours(slot, leaf) else leaf

    def inside_out(x: Any) -> Any:
        holds_moment = isinstance(x, nnx.Variable) and is_moment(x.get_raw_value())
        return x.get_raw_value().in_variables(x, moments.policy) if holds_moment else x

    return jax.tree.map(inside_out, map_state(convert, tx.init(params), are_zero), is_leaf=_is_variable_or_quantized)


def _is_variable_or_quantized(x: Any) -> bool:
    return isinstance(x, nnx.Variable) or is_quantized(x)


def _zero_outputs(jaxpr: Any) -> list[bool]:
    program = flatten(jaxpr)
    zeros: set[Node] = set()
    for step in program.steps:
        if step.keeps_values and not step.has(Trait.LOOKS_UP) and (step.inputs[0] in zeros or step.inputs[0].is_zero):
            zeros.update(step.outputs)
    return [node in zeros for node in program.outputs]


def initial_count(params: Any, policy: Policy, form: Form) -> Any:
    """Zero. `nnx.split` loses the state's type, which names the policy, so for NNX parameters this names it too."""
    count, tag = jnp.zeros((), jnp.int32), dict[str, Any]({POLICY_TAG: policy})
    leaves = jax.tree.leaves(params, is_leaf=_is_variable_or_quantized)
    if form is Form.PLAIN and any(isinstance(leaf, nnx.Variable) for leaf in leaves):
        return nnx.OptState(count, **tag)
    return count


def create_like(init: Callable[[Any], Any], params: Any) -> Any:
    """`init(params)` as one compiled program, in which XLA makes each moment in its format from the start."""
    if markers.inside_autoscale():
        return init(params)
    sharding = any_mesh_sharding(params)
    if sharding is None:
        return jax.jit(init)(params)

    def sharding_of(parameter: Any) -> Any:
        return mesh_sharding(jax.tree.leaves(parameter)[0])

    shardings = shardings_like(jax.eval_shape(init, params), params, sharding_of, sharding.mesh)
    return jax.jit(init, out_shardings=shardings)(params)


def counter_like(params: Any, start: Any = 0) -> jax.Array:
    """An int32 step count, replicated over the parameters' mesh."""
    return replicated_like(params, jnp.array(start, jnp.int32))
