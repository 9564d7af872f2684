"""The two ways to train an NNX model: a functional `TrainState`, and an `Optimizer` that updates in place."""

from __future__ import annotations

from typing import Any, Self

import jax
import optax
from flax import nnx

from ..core.paths import Path, path_of
from ..core.policy import PolicyLike
from ..core.scaled_array import is_scaled
from ..optim.initialize import counter_like, frozen_paths, store_params
from ..optim.stepping import take_step, wrap_optimizer
from ..train_state import BaseTrainState
from .serialization import serialize_by_path


def _frozen_paths(params: Any, frozen: Any) -> frozenset[Path]:
    """Strings are patterns. Anything else is an NNX filter."""
    if isinstance(frozen, str) or (isinstance(frozen, list | tuple | set) and all(isinstance(x, str) for x in frozen)):
        return frozen_paths(params, frozen)
    chosen = jax.tree.leaves_with_path(nnx.filter_state(params, frozen), is_leaf=is_scaled)
    if not chosen:
        raise ValueError(f"The filter frozen={frozen!r} matches no parameter. Correct or remove it.")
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
        """Stores float32 `params` narrow and sets up `tx`, as `st.TrainState.create` does.

        `frozen=` takes patterns, or an NNX filter.
        """
        return cls._create(params, tx, policy, step, graphdef=graphdef, **kwargs)

    def apply(self, state: Any, *states: Any) -> Any:
        """As Flax's: `output, (graphdef, new_state) = state.apply("params")(x)`. A string names a field."""
        return self.graphdef.apply(*(getattr(self, x) if isinstance(x, str) else x for x in (state, *states)))


serialize_by_path(TrainState)


class Optimizer(nnx.Pytree):
    """`flax.nnx.Optimizer` in low precision. Creating it stores the model's parameters narrow, in place.

        optimizer = st.nnx.Optimizer(model, optax.adamw(1e-3), policy="fp8")
        loss, grads = st.value_and_grad(loss_fn, policy=optimizer.policy)(model, batch)
        optimizer.update(model, grads)

    `frozen` takes patterns as in overrides, or an NNX filter. The parameters that match are stored once, in
    `Policy.frozen`'s format, and are not trained. `nnx.update(model, st.asarray(nnx.state(model)))` makes the model
    float32 again.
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
        self.tx = wrap_optimizer(tx, policy)
        self.policy = self.tx.policy
        self.wrt = wrt
        self.frozen = _frozen_paths(nnx.state(model, nnx.Any(nnx.Param, wrt)), frozen or ())
        stored = nnx.as_pure(nnx.state(model, nnx.Any(wrt, self._is_frozen)))
        nnx.update(model, store_params(stored, self.policy, self.frozen))
        params = self._params(model)
        self.step = nnx.OptState(counter_like(params))
        self.opt_state = nnx.data(_as_variables(self.tx.init(params), nnx.state(model, wrt)))

    @property
    def skipped_steps(self) -> jax.Array:
        """How many updates were skipped for a non-finite gradient."""
        return self.opt_state.skipped_steps[...]

    def update(self, model: Any, grads: Any, /, **extra_args: Any) -> Any:
        """Takes one step, changing the model and this optimizer. Returns the updates."""
        opt_state = jax.tree.map(lambda variable: variable.get_value(), self.opt_state, is_leaf=_is_variable)
        params, opt_state, updates = take_step(
            self.tx, self._params(model), opt_state, self._params(grads), self.step[...], **nnx.as_pure(extra_args)
        )
        nnx.update(model, params)
        jax.tree.map(lambda variable, value: variable.set_value(value), self.opt_state, opt_state, is_leaf=_is_variable)
        self.step[...] += 1
        return updates

    def _params(self, tree: Any) -> Any:
        return nnx.as_pure(nnx.state(tree, nnx.All(self.wrt, nnx.Not(self._is_frozen))))

    def _is_frozen(self, path: tuple[Any, ...], _: Any) -> bool:
        return tuple(map(str, path)) in self.frozen


def _as_variables(opt_state: Any, params: Any) -> Any:
    """Each leaf as an `OptState`. One that has its parameter's path and shape takes its metadata, sharding included."""
    variables = {path_of(keys): x for keys, x in jax.tree.leaves_with_path(params, is_leaf=_is_variable)}

    def wrap(keys: Any, leaf: Any) -> nnx.OptState[Any]:
        path = path_of(keys)
        owners = (variables.get(path[start:]) for start in range(len(path)))
        owner = next((x for x in owners if x is not None and x.get_raw_value().shape == leaf.shape), None)
        return nnx.OptState(leaf)

    return jax.tree.map_with_path(wrap, opt_state, is_leaf=is_scaled)


def _is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)
