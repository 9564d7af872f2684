"""The Optax transform that keeps any optimizer's moments narrow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.dtypes import float0

from ..core import storage
from ..core.moment import is_moment
from ..core.numerics import noise
from ..core.numerics.measuring import any_non_finite
from ..core.paths import Path
from ..core.policy import Policy, PolicyLike
from ..core.scaled_array import is_scaled, widened_cheaply
from ..core.storage import as_float32, has_16_bits
from ..core.tracing.markers import inside_autoscale, policy_scope
from ..core.xla import scheduling
from ..transform import discovery
from .initialize import create_like, init_narrow
from .inspection import looks_for_non_finite
from .moments import Slot, map_state
from .updates import to_stored_values


@storage.register_state
class DynamicRescaleState(NamedTuple):
    """
    Attributes:
      count: the updates so far, skipped ones included. It seeds the rounding.
      skipped_steps: the updates that were skipped for a non-finite gradient.
      inner_state: the wrapped optimizer's state, with its moments as `ScaledArray`s.
    """

    count: jax.Array  # type: ignore[assignment]
    skipped_steps: jax.Array
    inner_state: Any


@functools.cache
def _state_type(policy: Policy) -> type[DynamicRescaleState]:
    """A named tuple has no static field, so each policy has a subclass. That is how `autoscale` finds the policy."""

    def reduce(state: DynamicRescaleState) -> Any:
        return _state_under, (policy, *state)

    members = {"__slots__": (), "__module__": __name__, "__reduce__": reduce, "policy": policy}
    return type(DynamicRescaleState.__name__, (DynamicRescaleState,), members)


def _state_under(policy: Policy, *fields: Any) -> DynamicRescaleState:
    return _state_type(policy)(*fields)


class Proposal(NamedTuple):
    """An update whose new state is still float32."""

    updates: Any
    inner_state: Any
    skip: jax.Array
    counts_as_skipped: jax.Array


class DynamicRescale(optax.GradientTransformationExtraArgs):
    """What `dynamic_rescale` returns: an ordinary transformation that remembers its policy."""

    policy: Policy
    propose: Callable[..., Proposal]
    frozen: Collection[Path] = ()


def dynamic_rescale(tx: optax.GradientTransformation, policy: PolicyLike = "fp16") -> DynamicRescale:
    """Wraps an optimizer so that it computes in float32 and stores its moments narrow.

    Each update widens the gradients, parameters and state, calls `tx`, measures each moment's scale and
    rounds it stochastically. A non-finite gradient gives zero updates and leaves the state as it was,
    unless `tx` deals with it, as `optax.zero_nans` and `optax.apply_if_finite` do.

        tx = st.optim.dynamic_rescale(optax.adamw(1e-3), policy="fp8")
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)

    Plain parameters stay as they are. A 16-bit one's update takes it to a value that was rounded stochastically, so
    wrap the whole optimizer, with its learning rate. `ScaledArray`s need `st.optim.apply_updates`.
    """
    resolved = Policy.of(policy)
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"Expected an Optax optimizer, such as optax.adam(1e-3), but got {tx!r}.")
    inner = optax.with_extra_args_support(tx.gradient_transformation() if isinstance(tx, optax.MultiSteps) else tx)
    handles_non_finite: dict[Any, bool] = {}
    are_plain = False

    @policy_scope("fp32")
    def init(params: Any) -> DynamicRescaleState:
        inner_state = init_narrow(inner, params, resolved, are_plain)
        return _state_under(resolved, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), inner_state)

    @policy_scope("fp32")
    def propose(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Proposal:
        grads, wide_state = as_float32(updates), map_state(_read, state.inner_state)
        run = functools.partial(inner.update, grads, wide_state, as_float32(params), **_widen(extra_args))
        (updates, new_state), structure = run(), jax.tree.structure(grads)
        if structure not in handles_non_finite:
            handles_non_finite[structure] = looks_for_non_finite(run)
        skip = counts = discovery.marked(_any_non_finite(grads), resolved)
        if handles_non_finite[structure]:
            skip &= _any_non_finite((updates, jax.tree.map(_news, _widen(wide_state), _widen(new_state))))
            counts &= skip | ~jnp.array([jnp.any(x != 0) for x in jax.tree.leaves(updates)]).any()
        return Proposal(jax.tree.map(lambda x: jnp.where(skip, jnp.zeros_like(x), x), updates), new_state, skip, counts)

    def create(params: Any) -> DynamicRescaleState:
        nonlocal are_plain
        # Inside `autoscale` all parameters look plain, so a state that is reset there takes the last one's form.
        if not inside_autoscale():
            are_plain = not any(map(is_scaled, jax.tree.leaves(params, is_leaf=is_scaled)))
        return create_like(init, params)

    return from_parts(create, propose, resolved)


def from_parts(init: Callable[[Any], Any], propose: Callable[..., Proposal], policy: Policy) -> DynamicRescale:
    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, DynamicRescaleState]:
        proposal = propose(updates, state, params, **extra_args)
        if params is None and any(map(has_16_bits, jax.tree.leaves(updates, is_leaf=is_scaled))):
            raise ValueError(
                "Small updates of 16-bit parameters are lost unless they are rounded stochastically, and that needs "
                "the parameters. Call tx.update(grads, opt_state, params)."
            )
        return to_stored_values(proposal.updates, params, state.count), store_state(state, proposal)

    transformation = DynamicRescale(init, update)  # type: ignore[arg-type]
    transformation.policy, transformation.propose = policy, propose
    return transformation


def _read(_: Slot, leaf: Any) -> Any:
    return leaf.like_parameter(widened_cheaply(leaf.unfolded())) if is_moment(leaf) else widened_cheaply(leaf)


def _any_non_finite(tree: Any) -> jax.Array:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if getattr(leaf, "dtype", None) != float0]
    return any_non_finite([leaf for leaf in leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)])


def _news(old: Any, new: Any) -> Any:
    """The new entries, but for those that were not finite before, such as the best loss at the start."""
    return jnp.where(jnp.isfinite(old), new, 0) if storage.is_float(old) else None


@policy_scope("fp32")
def store_state(state: DynamicRescaleState, proposal: Proposal, after: Any = None) -> DynamicRescaleState:
    """The proposed state, held as `state` is. `after` is a stored array to wait for."""
    skip = proposal.skip
    # Two wrapped optimizers in one `partition` have the same count, but not the same leaves.
    paths = "".join(jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(proposal.inner_state))
    seeds = noise.seeds(storage.after_storing(state.count, after), paths)

    last: dict[int, Any] = {}

    def keep_or_replace(old: Any, new: Any) -> Any:
        if not storage.is_float(old):
            return jnp.where(skip, old, new)
        # A scaled leaf here belongs to a nested `dynamic_rescale`, which has rounded it already.
        return storage.store(widened_cheaply(new), old, np.uint32(0), skip)

    def store(slot: Slot, old: Any, new: Any) -> Any:
        if slot.order is None or not (is_moment(old) or storage.is_float(old)):
            return jax.tree.map(keep_or_replace, old, new, is_leaf=is_scaled)
        seed = storage.in_turn(next(seeds), last.get(slot.order))
        (new,) = jax.tree.leaves(new)  # out of any NNX variable
        held = old.unfolded() if is_moment(old) else old
        last[slot.order] = storage.store(scheduling.recomputed(new), held, seed, skip, stay_positive=slot.order == 2)
        return old.holding(last[slot.order]) if is_moment(old) else last[slot.order]

    return state._replace(
        count=state.count + 1,
        skipped_steps=state.skipped_steps + proposal.counts_as_skipped.astype(jnp.int32),
        inner_state=map_state(store, state.inner_state, proposal.inner_state),
    )


def _widen(tree: Any) -> Any:
    return jax.tree.map(widened_cheaply, tree, is_leaf=is_scaled)
