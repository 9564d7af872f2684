"""The two ways to train an NNX model: a functional `TrainState`, and an `Optimizer` that updates in place."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ..core.paths import Path, path_of
from ..core.policy import PolicyLike
from ..core.scaled_array import is_scaled
from ..core.tracing import views
from ..optim.initialize import counter_like
from ..optim.parameters import frozen_paths, requantized, store_params
from ..optim.stepping import init_optimizer, take_step, wrap_optimizer
from ..train_state import BaseTrainState
from .partitioning import as_variables, fit_metadata, is_variable
from .serialization import serialize_by_path


def _frozen_paths(params: Any, patterns: Any) -> frozenset[Path]:
    """Strings are patterns. Anything else is an NNX filter."""
    if all(isinstance(x, str) for x in (patterns if isinstance(patterns, list | tuple | set) else [patterns])):
        return frozen_paths(params, patterns)
    chosen = jax.tree.leaves_with_path(nnx.filter_state(params, patterns), is_leaf=is_scaled)
    if not chosen:
        raise ValueError(f"The filter frozen={patterns!r} matches no parameter. Correct or remove it.")
    return frozenset(path_of(keys) for keys, _ in chosen)


class TrainState(BaseTrainState):
    """`flax.nnx.TrainState`, whose parameters and moments are `ScaledArray`s. Subclass it to add fields.

    graphdef, params = nnx.split(model)
    state = st.nnx.TrainState.create(graphdef, params=params, tx=optax.adamw(1e-3), policy="fp8")
    """

    graphdef: nnx.GraphDef[Any]

    _frozen_paths = staticmethod(_frozen_paths)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        serialize_by_path(cls)

    @classmethod
    def create(
        cls,
        graphdef: nnx.GraphDef[Any],
        *,
        params: Any,
        tx: optax.GradientTransformation,
        step: int = 0,
        policy: PolicyLike | None = None,
        **kwargs: Any,
    ) -> Self:
        """Quantizes `params` and sets up `tx`, as `st.TrainState.create` does.

        `frozen=` takes patterns, or an NNX filter.
        """
        state = cls._create(params, tx, policy, step, graphdef=graphdef, **kwargs)
        jax.tree.map(fit_metadata, (state.params, state.opt_state), is_leaf=is_variable)
        return state

    def apply(self, state: Any, *states: Any) -> Any:
        """As Flax's: `output, (graphdef, new_state) = state.apply("params")(x)`. A string names a field."""
        return self.graphdef.apply(*(getattr(self, x) if isinstance(x, str) else x for x in (state, *states)))


serialize_by_path(TrainState)


class Optimizer(nnx.Pytree):
    """`flax.nnx.Optimizer` in low precision. Creating it quantizes the model's parameters, in place.

        optimizer = st.nnx.Optimizer(model, optax.adamw(1e-3), policy="fp8")
        loss, grads = st.value_and_grad(loss_fn)(model, batch)
        optimizer.update(model, grads)

    `frozen` takes patterns as in overrides, or an NNX filter. The parameters that match are stored once, in
    `Policy.frozen`'s format, and are not trained. `nnx.update(model, st.asarray(nnx.state(model)))` makes the model
    float32 again, until the next update.
    """

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        wrt: Any = nnx.Param,
        policy: PolicyLike | None = None,
        frozen: Any = (),
    ) -> None:
        self.wrt = wrt
        self.frozen = _frozen_paths(nnx.state(model, nnx.Any(nnx.Param, wrt)), frozen or ())
        self.tx = wrap_optimizer(tx, policy, self._params(model))
        self.policy = self.tx.policy
        stored = nnx.as_pure(nnx.state(model, nnx.Any(wrt, self._is_frozen)))
        nnx.update(model, store_params(stored, self.policy, self.frozen))
        for _, node in nnx.iter_graph(model):
            fit_metadata(node)
        params = self._params(model)
        self.step = nnx.OptState(counter_like(params))
        self.opt_state = nnx.data(as_variables(init_optimizer(self.tx, params), nnx.state(model, wrt)))

    @property
    def skipped_steps(self) -> jax.Array:
        """How many updates were skipped for a non-finite gradient."""
        return self.opt_state.skipped_steps[...]

    def update(self, model: Any, grads: Any, /, **extra_args: Any) -> Any:
        """Takes one step, changing the model and this optimizer. Returns the updates."""
        opt_state = jax.tree.map(lambda variable: variable.get_value(), self.opt_state, is_leaf=is_variable)
        params, opt_state, updates = take_step(
            self.tx, self._params(model), opt_state, self._params(grads), self.step[...], **nnx.as_pure(extra_args)
        )
        nnx.update(model, params, self._requantized_frozen(model))
        jax.tree.map(lambda variable, value: variable.set_value(value), self.opt_state, opt_state, is_leaf=is_variable)
        self.step[...] += 1
        return updates

    def _requantized_frozen(self, model: Any) -> Any:
        """The frozen parameters, stored again if a user has replaced them by plain arrays."""
        params = nnx.as_pure(nnx.state(model, self._is_frozen))
        known = views.frozen_paths(params)

        def renewed(keys: Any, x: Any) -> Any:  # `autoscale` writes back only the variables that have a new array
            return x if is_scaled(x) or path_of(keys) in known else jnp.copy(x)

        return requantized(jax.tree.map_with_path(renewed, params, is_leaf=is_scaled), self.policy, self.frozen)

    def _params(self, tree: Any) -> Any:
        return nnx.as_pure(nnx.state(tree, nnx.All(self.wrt, nnx.Not(self._is_frozen))))

    def _is_frozen(self, path: tuple[Any, ...], _: Any) -> bool:
        return tuple(map(str, path)) in self.frozen
