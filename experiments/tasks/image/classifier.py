"""One way to call a user's model, whether it is written in linen or NNX."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from ...errors import UserError
from ..task import RUN_ONCE, PyTree


class Classifier:
    """Builds a model from a class or a function, passing those of `facts` and `rngs` that it has parameters for."""

    _graph: Any
    _rngs: PyTree

    def __init__(self, model: Any, model_args: Mapping[str, Any], **facts: Any) -> None:
        if isinstance(model, nnx.Module) or (isinstance(model, nn.Module) and model_args):
            raise UserError("Set config.model to the model's class, not an instance, with config.model_args for it.")
        self._make = (lambda: model) if isinstance(model, nn.Module) else functools.partial(model, **model_args)
        self._facts = {name: value for name, value in facts.items() if name not in model_args}

    def init(self, key: jax.Array, images: jax.Array) -> tuple[PyTree, PyTree]:
        """The parameters, and the other variables."""
        model = self._make(**_accepted(self._make, **self._facts, rngs=nnx.Rngs(key)))
        if isinstance(model, nnx.Module):
            self._graph, *states = nnx.split(model, nnx.Param, nnx.RngState, ...)
            params, self._rngs, variables = states
            self._apply = self._apply_nnx
            return params, variables
        if not isinstance(model, nn.Module):
            raise UserError(f"config.model made a {type(model).__name__}. It must make a linen or NNX module.")
        self._module, self._apply = model, self._apply_linen
        init = jax.jit(functools.partial(model.init, **_mode(model, False)), compiler_options=RUN_ONCE)
        collections = dict(nn.unbox(init(key, images)))
        return collections.pop("params"), collections

    def __call__(self, params: PyTree, variables: PyTree, images: jax.Array, key: jax.Array | None = None) -> Any:
        """The logits and the new variables: in training mode if there is a key, else in evaluation mode."""
        return self._apply(params, variables, images, key)

    def _apply_linen(self, params: PyTree, variables: PyTree, images: jax.Array, key: jax.Array | None) -> Any:
        # Linen falls back on the `params` stream for any other, such as `dropout`.
        rngs = {} if key is None else {"params": key}
        mode = _mode(self._module, train=key is not None)
        return self._module.apply({"params": params, **variables}, images, rngs=rngs, mutable=list(variables), **mode)

    def _apply_nnx(self, params: PyTree, variables: PyTree, images: jax.Array, key: jax.Array | None) -> Any:
        rngs = self._rngs if key is None else _reseeded(self._rngs, key)
        model = nnx.merge(self._graph, params, rngs, variables, copy=True)
        (model.eval if key is None else model.train)()
        logits = model(images, **_mode(model, train=key is not None))
        return logits, nnx.state(model, nnx.Param, nnx.RngState, ...)[2]


def check_model_args(model: Callable[..., Any], model_args: Mapping[str, Any]) -> None:
    """Raises UserError if building the model would lack an argument, or get one that it doesn't take."""
    make = functools.partial(model, **model_args)
    facts = _accepted(make, num_classes=None, image_shape=None, rngs=None)
    fn, args = make.func, make.args
    if isinstance(fn, type):
        fn, args = fn.__init__, (None, *args)  # type: ignore[misc]
    try:
        inspect.signature(fn).bind(*args, **make.keywords, **facts)
    except TypeError as error:
        raise UserError(f"model_args does not suit the model: {error}. Set config.model_args to match.") from None


def _mode(model: Any, train: bool) -> dict[str, Any]:
    return _accepted(model.__call__, train=train, training=train, is_training=train, deterministic=not train)


def _accepted(fn: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    bound: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        bound |= fn.keywords
        fn = fn.func
    # The signature of an NNX class is its metaclass's.
    parameters = inspect.signature(fn.__init__ if isinstance(fn, type) else fn).parameters  # type: ignore[misc]
    return {name: value for name, value in keywords.items() if name in parameters and name not in bound}


def _reseeded(rngs: PyTree, key: jax.Array) -> PyTree:
    leaves, structure = jax.tree.flatten(rngs)
    for index, leaf in enumerate(leaves):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[index] = jax.random.split(jax.random.fold_in(key, index), leaf.shape)
    return jax.tree.unflatten(structure, leaves)
