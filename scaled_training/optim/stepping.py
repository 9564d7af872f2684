"""What the linen and NNX train states share: setting up an optimizer, and taking a step with it."""

from __future__ import annotations

from typing import Any

import jax
import optax

from ..core.policy import DEFAULT_POLICY, Policy, PolicyLike
from ..core.scaled_array import is_scaled
from ..core.storage import as_float32
from ..core.tracing import views
from ..transform.discovery import policy_of_state
from .formats import Form
from .parameters import requantized
from .transform import DynamicRescale, dynamic_rescale, requiring, store_state
from .updates import add_updates


def wrap_optimizer(tx: optax.GradientTransformation, policy: PolicyLike | None, params: Any) -> DynamicRescale:
    """`tx` under `dynamic_rescale`, unless it is already."""
    if not isinstance(tx, DynamicRescale):
        return dynamic_rescale(tx, _implied_policy(tx, params) if policy is None else policy)
    if policy is not None and Policy.of(policy) != tx.policy:
        raise ValueError(
            f"The optimizer was wrapped with {tx.policy!r}, but the state is given {Policy.of(policy)!r}. "
            "Name the policy once, or pass the optimizer unwrapped."
        )
    return tx


def _implied_policy(tx: Any, params: Any) -> Policy:
    """That of stored parameters, or of a `dynamic_rescale` inside the optimizer."""
    state = jax.eval_shape(lambda: tx.init(as_float32(params))) if hasattr(tx, "init") else None
    return policy_of_state((params, state)) or DEFAULT_POLICY


def init_optimizer(tx: optax.GradientTransformation, params: Any) -> Any:
    """The optimizer's state for stored parameters. Inside `autoscale` they look plain."""
    with requiring(Form.SCALED):
        return tx.init(params)


def take_step(tx: Any, params: Any, opt_state: Any, grads: Any, step: Any, **extra_args: Any) -> tuple[Any, Any, Any]:
    """Returns the new parameters, the new optimizer state and the updates."""
    stored = jax.tree.map(views.source, params, is_leaf=is_scaled)
    with requiring(Form.SCALED):
        proposal = tx.propose(grads, opt_state, stored, **extra_args)
    stored, last_stored = add_updates(stored, proposal.updates, step, proposal.skip)
    params = jax.tree.map(views.view_like, requantized(stored, tx.policy, tx.frozen), params, is_leaf=is_scaled)
    # The parameters read the old moments. Stored after them, the new ones can overwrite those in place.
    return params, store_state(opt_state, proposal, last_stored), proposal.updates
