"""Creates an optimizer's narrow state, sharded like the parameters, without a float32 copy of it all."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ..core import storage
from ..core.formats import FLOAT16, FLOAT32, Format
from ..core.moment import Moment, is_moment
from ..core.policy import Policy
from ..core.scaled_array import is_narrow
from ..core.sharding import any_mesh_sharding, mesh_sharding, replicated_like
from ..core.storage import as_float32
from ..core.tracing import markers
from ..transform.program import Node
from ..transform.registry import Trait
from ..transform.trace import flatten
from .formats import stored_format
from .inspection import least_bits
from .moments import Slot, map_state
from .owners import shardings_like


def init_narrow(tx: optax.GradientTransformationExtraArgs, params: Any, policy: Policy, are_plain: bool) -> Any:
    """An optimizer's initial state, with its moments narrow. Those of plain parameters are `Moment`s."""
    params = as_float32(params)
    traced, shapes = jax.make_jaxpr(lambda: tx.init(params), return_shape=True)()
    state, slots = tx.init(params), list[Slot]()
    map_state(lambda slot, leaf: slots.extend([slot] * len(jax.tree.leaves(leaf))), state)
    bits = least_bits(tx.update, params, state, slots) if any(slot.order for slot in slots) else [0] * len(slots)
    facts = (jax.tree.unflatten(jax.tree.structure(shapes), each) for each in (_zero_outputs(traced), bits))

    def convert(slot: Slot, leaf: Any, is_zero: Any, least: Any) -> Any:
        # Another type is the optimizer's own choice, such as Adam's `mu_dtype`.
        if slot.order is None or getattr(leaf, "dtype", None) != jnp.float32:
            return leaf
        field = "first_moment" if slot.order == 1 else "second_moment"
        format = stored_format(policy, field, slot.parameter, leaf.ndim)
        if format.bits < least:  # The scale keeps its shape, so that a narrower saved state fits.
            format = Format((FLOAT32 if least > 16 else FLOAT16).dtype, format.block_size)
        elif slot.order == 2:  # Squares span twice the exponents that gradients do.
            format = dataclasses.replace(format, signed=False)
        if markers.inside_autoscale() and not are_plain:
            return storage.convert(leaf, format)
        format = Moment.suitable(format) if are_plain else format
        # XLA would measure a tensor of zeros at compile time, at seconds per million entries.
        stored = storage.zeros_like(leaf, format) if is_zero else storage.to_scaled(leaf, format)
        return Moment.folding(stored, leaf) if are_plain else stored

    def inside_out(x: Any) -> Any:
        holds_moment = isinstance(x, nnx.Variable) and is_moment(x.get_raw_value())
        return x.get_raw_value().in_variables(x, policy) if holds_moment else x

    return jax.tree.map(inside_out, map_state(convert, state, *facts), is_leaf=_is_variable_or_narrow)


def _is_variable_or_narrow(x: Any) -> bool:
    return isinstance(x, nnx.Variable) or is_narrow(x)


def _zero_outputs(jaxpr: Any) -> list[bool]:
    program = flatten(jaxpr)
    zeros: set[Node] = set()
    for step in program.steps:
        if step.keeps_values and not step.has(Trait.LOOKS_UP) and (step.inputs[0] in zeros or step.inputs[0].is_zero):
            zeros.update(step.outputs)
    return [node in zeros for node in program.outputs]


def create_like(init: Callable[[Any], Any], params: Any) -> Any:
    """`init(params)` as one compiled program, in which XLA makes each moment narrow from the start."""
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
