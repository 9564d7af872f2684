"""The Optax transform that keeps any optimizer's moments in low precision."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.dtypes import float0

from ..core import storage
from ..core.numerics.measuring import any_non_finite
from ..core.paths import Path
from ..core.policy import Policy, PolicyLike
from ..core.scaled_array import dequantized_cheaply, is_quantized, is_scaled
from ..core.storage import as_float32, has_16_bits
from ..core.tracing import views
from ..core.tracing.markers import mark_policy, policy_scope
from .formats import Form, implies_packing
from .initialize import create_like, initial_count, initial_state
from .inspection import least_bits, looks_for_non_finite
from .learning_rate import check_learning_rate
from .moment_storage import MomentStorage
from .updates import to_stored_values


@storage.register_state
class DynamicRescaleState(NamedTuple):
    """The state of `dynamic_rescale`.

    Attributes:
      count: the updates so far, skipped ones included. It seeds the rounding.
      skipped_steps: the updates that were skipped for a non-finite gradient.
      inner_state: the wrapped optimizer's state, with its moments in low precision.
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
    """An update whose new state is still float32, and how to store that."""

    updates: Any
    inner_state: Any
    skip: jax.Array
    counts_as_skipped: jax.Array
    moments: MomentStorage


class DynamicRescale(optax.GradientTransformationExtraArgs):
    """What `dynamic_rescale` returns: an ordinary transformation that remembers its policy."""

    policy: Policy
    propose: Callable[..., Proposal]
    frozen: Collection[Path] = ()


def dynamic_rescale(
    tx: optax.GradientTransformation, policy: PolicyLike = "fp16", packed: bool = False
) -> DynamicRescale:
    """Wraps an optimizer so that it computes in float32, and stores its moments in low precision.

        tx = st.optim.dynamic_rescale(optax.adamw(1e-3), policy="fp8")
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)

    Plain parameters get plain bfloat16 moments, which are rounded stochastically. `ScaledArray`s get moments in the
    policy's formats, and need `st.optim.apply_updates`. A non-finite gradient gives zero updates and leaves the state
    as it was, unless `tx` deals with it, as `optax.zero_nans` and `optax.apply_if_finite` do.

    Args:
      tx: the optimizer. For 16-bit parameters it must be the whole one, with its learning rate: each update takes such
        a parameter to a value that was rounded stochastically, so nothing may change the update afterwards.
      policy: a `Policy` or a preset's name. An `autoscale` around the step follows it.
      packed: whether plain parameters' moments take the policy's formats too. Their leaves are then codes and scales,
        and only `st.asarray` and `st.tree` give their values. A policy with 4-bit moments implies it.
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"Expected an Optax optimizer, such as optax.adam(1e-3), but got {tx!r}.")
    inner = optax.with_extra_args_support(tx.gradient_transformation() if isinstance(tx, optax.MultiSteps) else tx)
    wrapper = _Wrapper(inner, Policy.of(policy), packed)
    return from_parts(wrapper.init, wrapper.propose, wrapper.policy)


_required_form: contextvars.ContextVar[Form | None] = contextvars.ContextVar("required_form", default=None)


@contextlib.contextmanager
def requiring(form: Form | None) -> Iterator[None]:
    """Within it, moments take this form whatever their parameters look like."""
    token = _required_form.set(form)
    try:
        yield
    finally:
        _required_form.reset(token)


class _Wrapper:
    """An optimizer under a policy. Its dictionaries only save tracing the optimizer again."""

    def __init__(self, inner: optax.GradientTransformationExtraArgs, policy: Policy, packed: bool) -> None:
        self.inner, self.policy = inner, policy
        self._plain_form = Form.PACKED if packed or implies_packing(policy) else Form.PLAIN
        self._inits = {form: functools.partial(self._init, form) for form in Form}  # `jit` caches by function
        self._least_bits: dict[Any, dict[Path, int | None]] = {}
        self._handles_non_finite: dict[Any, bool] = {}

    def init(self, params: Any) -> DynamicRescaleState:
        check_learning_rate(self.inner, params)
        return create_like(self._inits[self._form(params)], params)

    @policy_scope("fp32")
    def _init(self, form: Form, params: Any) -> DynamicRescaleState:
        with _nested_in(form):
            params = as_float32(params)
            inner_state = initial_state(self.inner, params, self._storage(form, params))
        count = initial_count(params, self.policy, form)
        return _state_under(self.policy, count, jnp.zeros((), jnp.int32), inner_state)

    @policy_scope("fp32")
    def propose(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Proposal:
        form = self._form((params, state.inner_state))
        if form is Form.PACKED and isinstance(params, nnx.State):
            form = Form.PLAIN  # for a moment that a user has unpacked: `nnx.Optimizer` can't split its variable again
        grads, params, structure = as_float32(updates), as_float32(params), jax.tree.structure(updates)
        with _nested_in(form):
            moments = self._storage(form, params if _holds_only_arrays(params) else grads)
            old_state = moments.dequantize(state.inner_state)
            run = functools.partial(self.inner.update, grads, old_state, params, **_dequantize(extra_args))
            updates, new_state = run()
            if structure not in self._handles_non_finite:
                self._handles_non_finite[structure] = looks_for_non_finite(run)
        skip = counts = mark_policy(_any_non_finite(grads), self.policy)
        if self._handles_non_finite[structure]:
            changes = jax.tree.map(_where_finite_before, _dequantize(old_state), _dequantize(new_state))
            skip &= _any_non_finite((updates, changes))
            counts &= skip | ~jnp.array([jnp.any(x != 0) for x in jax.tree.leaves(updates)]).any()
        updates = jax.tree.map(lambda x: jnp.where(skip, jnp.zeros_like(x), x), updates)
        return Proposal(updates, new_state, skip, counts, moments)

    def _form(self, tree: Any) -> Form:
        return _required_form.get() or (Form.SCALED if views.holds_scaled(tree) else self._plain_form)

    def _storage(self, form: Form, params: Any) -> MomentStorage:
        leaves, structure = jax.tree.flatten(params, is_leaf=is_quantized)
        key = structure, tuple((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        if key not in self._least_bits:
            self._least_bits[key] = least_bits(self.inner, params)
        return MomentStorage(self.policy, form, self._least_bits[key])


def _nested_in(form: Form) -> contextlib.AbstractContextManager[None]:
    """A `dynamic_rescale` inside another sees float32 parameters. It saves as much memory as the outer one would."""
    return requiring(None if form is Form.PLAIN else Form.PACKED)


def _holds_only_arrays(params: Any) -> bool:
    """An update may be given no parameters, or a whole Equinox model with its functions."""
    leaves = jax.tree.leaves(params)
    return bool(leaves) and all(map(storage.is_array, leaves))


def from_parts(init: Callable[[Any], Any], propose: Callable[..., Proposal], policy: Policy) -> DynamicRescale:
    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, DynamicRescaleState]:
        proposal = propose(updates, state, params, **extra_args)
        if params is None and any(map(has_16_bits, jax.tree.leaves(updates, is_leaf=is_scaled))):
            raise ValueError(
                "Small updates of 16-bit parameters are lost unless they are rounded stochastically, and that needs "
                "the parameters. Call tx.update(grads, opt_state, params)."
            )
        return to_stored_values(proposal.updates, params, _count_of(state)), store_state(state, proposal)

    transformation = DynamicRescale(init, update)  # type: ignore[arg-type]
    transformation.policy, transformation.propose = policy, propose
    return transformation


@policy_scope("fp32")
def store_state(state: DynamicRescaleState, proposal: Proposal, last_stored: Any = None) -> DynamicRescaleState:
    """The proposed state, in low precision. It is stored only once the array `last_stored` has been."""
    step = storage.after_storing(_count_of(state), last_stored)
    return state._replace(
        count=jax.tree.map(lambda count: count + 1, state.count),
        skipped_steps=state.skipped_steps + proposal.counts_as_skipped.astype(jnp.int32),
        inner_state=proposal.moments.quantize(state.inner_state, proposal.inner_state, step, proposal.skip),
    )


def _count_of(state: DynamicRescaleState) -> jax.Array:
    (count,) = jax.tree.leaves(state.count)  # out of any NNX variable
    return count


def _any_non_finite(tree: Any) -> jax.Array:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if getattr(leaf, "dtype", None) != float0]
    return any_non_finite([leaf for leaf in leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)])


def _where_finite_before(old: Any, new: Any) -> Any:
    """The new entries, but for those that were not finite before, such as the best loss at the start."""
    return jnp.where(jnp.isfinite(old), new, 0) if storage.is_float(old) else None


def _dequantize(tree: Any) -> Any:
    return jax.tree.map(dequantized_cheaply, tree, is_leaf=is_scaled)
