"""Creates narrow parameters and optimizer state, sharded like the parameters, without a float32 copy of it all."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding

from ..core import storage
from ..core.formats import E4M3, E5M2, FLOAT16, FLOAT32, Format
from ..core.layout import Layout
from ..core.moment import Moment, is_moment
from ..core.paths import Path, check_patterns, matches, path_of
from ..core.policy import Policy
from ..core.scaled_array import ScaledArray, is_narrow, is_scaled, widened_cheaply
from ..core.sharding import mesh_sharding
from ..core.tracing import markers, narrowing
from ..transform.program import Node
from ..transform.registry import Trait
from ..transform.trace import flatten
from .inspection import least_bits
from .moments import Slot, map_state
from .owners import shardings_like


def frozen_paths(params: Any, patterns: str | Iterable[Any]) -> frozenset[Path]:
    """The paths of the parameters that match a pattern. A path stands for itself."""
    given = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    if isinstance(patterns, Mapping) or not all(isinstance(each, str | tuple) for each in given):
        raise TypeError(
            f"`frozen` takes patterns of parameters' paths, such as ['encoder', '*/bias']; got {patterns!r}."
        )
    paths, texts = _paths(params), [each for each in given if isinstance(each, str)]
    exact = {tuple(map(str, each)) for each in given if isinstance(each, tuple)}
    texts += ["/".join(path) for path in exact.difference(paths)]
    check_patterns(texts, paths, "frozen pattern", "parameter")
    return frozenset(path for path in paths if path in exact or any(matches(text, path) for text in texts))


def _paths(params: Any) -> list[Path]:
    return [path_of(keys) for keys, _ in jax.tree.leaves_with_path(params, is_leaf=is_scaled)]


def store_params(
    params: Any, policy: Policy, frozen: Iterable[Any] = (), load: Callable[[Path, Any], Any] | None = None
) -> Any:
    """Float parameters in the policy's formats, one leaf at a time. `load(path, leaf)` gives each one's values."""
    policy.check_overrides(_paths(params), "parameter (for a layer without parameters, use st.policy_scope)")
    paths = frozen_paths(params, frozen)

    def convert(keys: Any, given: Any) -> Any:
        path = path_of(keys)
        return store_param(given if load is None else load(path, given), path, policy, path in paths, _origin(given))

    return jax.tree.map_with_path(convert, params, is_leaf=is_scaled)


def store_param(leaf: Any, path: Path, policy: Policy, frozen: bool, origin: str | None = None) -> Any:
    if not storage.is_float(leaf) and not isinstance(leaf, float):
        return leaf
    format = policy.stored("frozen" if frozen else "params", path, len(getattr(leaf, "shape", ())))
    if frozen and getattr(leaf, "dtype", None) in (E4M3.dtype, E5M2.dtype) and not markers.inside_autoscale():
        leaf = ScaledArray(jnp.asarray(leaf), _replicated_like(leaf, jnp.ones((), jnp.float32)))
    is_narrow_enough = frozen and is_scaled(leaf) and leaf.format.bits <= format.bits
    stored = leaf if is_narrow_enough else storage.convert(leaf, format)
    if not is_scaled(stored):  # as it looks inside `autoscale`
        return stored
    return storage.held_like(stored, Layout(frozen=frozen, origin=origin, policy=policy))


def narrowed(params: Any, policy: Policy, frozen: Collection[Path]) -> Any:
    """The parameters, with any that a user has replaced by a plain array stored again."""

    def convert(keys: Any, leaf: Any) -> Any:
        if is_scaled(leaf) or not storage.is_float(leaf):
            return leaf
        path = path_of(keys)

        def store(x: Any) -> Any:
            return store_param(x, path, policy, path in frozen, _origin(x))

        return narrowing.request(leaf, store) if markers.inside_autoscale() else store(leaf)

    return jax.tree.map_with_path(convert, params, is_leaf=is_scaled)


def _origin(leaf: Any) -> str | None:
    if is_scaled(leaf):
        return leaf.layout.origin
    return leaf.dtype.name if has_16_bits(leaf) else None


def init_narrow(tx: optax.GradientTransformationExtraArgs, params: Any, policy: Policy) -> Any:
    """An optimizer's initial state, with its moments narrow. Those of plain parameters are `Moment`s."""
    are_plain = not any(map(is_scaled, jax.tree.leaves(params, is_leaf=is_scaled)))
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
        format = policy.stored("first_moment" if slot.order == 1 else "second_moment", slot.parameter, leaf.ndim)
        if format.bits < least:  # The scale keeps its shape, so that a narrower saved state loads with a cast.
            format = Format((FLOAT32 if least > 16 else FLOAT16).dtype, format.block_size)
        elif slot.order == 2:  # Squares span twice the exponents that gradients do.
            format = dataclasses.replace(format, signed=False)
        if markers.inside_autoscale():
            return storage.convert(leaf, format)
        format = Moment.suitable(format) if are_plain else format
        # XLA would measure a tensor of zeros at compile time, at seconds per million entries.
        stored = storage.zeros_like(leaf, format) if is_zero else storage.convert(leaf, format)
        return Moment.folding(stored, leaf) if are_plain else stored

    def inside_out(x: Any) -> Any:
        holds_moment = isinstance(x, nnx.Variable) and is_moment(x.get_raw_value())
        return x.get_raw_value().in_variables(x, policy) if holds_moment else x

    return jax.tree.map(inside_out, map_state(convert, state, *facts), is_leaf=_is_variable_or_narrow)


def _is_variable_or_narrow(x: Any) -> bool:
    return isinstance(x, nnx.Variable) or is_narrow(x)


def as_float32(tree: Any) -> Any:
    """What the wrapped optimizer is given: float32 for `ScaledArray`s and for 16-bit arrays."""

    def widen(x: Any) -> Any:
        return x.astype(jnp.float32) if has_16_bits(x) else widened_cheaply(x)

    return jax.tree.map(widen, tree, is_leaf=is_scaled)


def has_16_bits(x: Any) -> bool:
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)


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
    sharding = _any_sharding(params)
    if sharding is None:
        return jax.jit(init)(params)

    def sharding_of(parameter: Any) -> Any:
        return mesh_sharding(jax.tree.leaves(parameter)[0])

    shardings = shardings_like(jax.eval_shape(init, params), params, sharding_of, sharding.mesh)
    return jax.jit(init, out_shardings=shardings)(params)


def _any_sharding(params: Any) -> NamedSharding | None:
    return next(filter(None, map(mesh_sharding, jax.tree.leaves(params))), None)


def counter_like(params: Any, start: Any = 0) -> jax.Array:
    """An int32 step count, replicated over the parameters' mesh."""
    return _replicated_like(params, jnp.array(start, jnp.int32))


def _replicated_like(params: Any, scalar: jax.Array) -> jax.Array:
    sharding = _any_sharding(params)
    return scalar if sharding is None else jax.device_put(scalar, NamedSharding(sharding.mesh, jax.P()))
