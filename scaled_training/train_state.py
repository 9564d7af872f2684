"""`TrainState`: Flax's, with parameters and moments in low precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax
import optax
from flax import struct

from .core.policy import Policy, PolicyLike
from .core.storage import register_state
from .optim.freezing import freeze
from .optim.initialize import counter_like
from .optim.parameters import frozen_paths, store_params
from .optim.stepping import init_optimizer, take_step, wrap_optimizer


@register_state
class BaseTrainState(struct.PyTreeNode):
    """The fields and the update that the linen and NNX train states have in common."""

    step: jax.Array
    params: Any
    tx: optax.GradientTransformation = struct.field(pytree_node=False)
    opt_state: Any
    policy: Policy = struct.field(pytree_node=False)

    _frozen_paths = staticmethod(frozen_paths)

    @classmethod
    def _create(cls, params: Any, tx: Any, policy: PolicyLike | None, step: Any = 0, **fields: Any) -> Self:
        frozen = cls._frozen_paths(params, fields.pop("frozen", None) or ())
        tx = freeze(wrap_optimizer(tx, policy, params), frozen)
        params = store_params(params, tx.policy, frozen)
        step = counter_like(params, step)
        return cls(step=step, params=params, tx=tx, opt_state=init_optimizer(tx, params), policy=tx.policy, **fields)

    @property
    def skipped_steps(self) -> jax.Array:
        """How many updates were skipped for a non-finite gradient."""
        return self.opt_state.skipped_steps

    def apply_gradients(self, grads: Any, **kwargs: Any) -> Self:
        """Takes one step on plain or scaled gradients, and replaces the fields in `kwargs`.

        A non-finite gradient leaves the parameters and moments as they were. `step` advances all the same.
        """
        params, opt_state, _ = take_step(self.tx, self.params, self.opt_state, grads, self.step)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)


class TrainState(BaseTrainState):
    """Flax's `TrainState`, whose parameters and moments are `ScaledArray`s. Subclass it to add fields.

    state = st.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3), policy="fp8")
    state = state.apply_gradients(grads=grads)
    """

    apply_fn: Callable[..., Any] = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., Any],
        params: Any,
        tx: optax.GradientTransformation,
        policy: PolicyLike | None = None,
        **kwargs: Any,
    ) -> Self:
        """Quantizes `params` and sets up `tx`. Vectors stay float32. The state is sharded as the parameters are.

        The policy is by default that of a `dynamic_rescale` in `tx`, or of stored `params`, and otherwise `"fp16"`.

        `frozen=` takes patterns, as overrides do. The parameters that match are stored once, in `Policy.frozen`'s
        format, and get no gradient, no moments and no update.
        """
        return cls._create(params, tx, policy, apply_fn=apply_fn, **kwargs)
