"""The state of a run, and how it is first made and placed on the devices."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState as PlainTrainState

import scaled_training as st

from ..errors import UserError
from ..tasks.task import PyTree, Task, Unread
from ..workdir.tensors import is_scaled, parts_of
from .devices import Devices


class State(NamedTuple):
    train: Any  # st.TrainState, or Flax's under the policy `none`.
    variables: PyTree

    @property
    def skipped_steps(self) -> jax.Array | int:
        return getattr(self.train, "skipped_steps", 0)

    def arrays(self) -> dict[str, PyTree]:
        """Everything that changes during a run, by its name in a checkpoint."""
        train = self.train
        return {"params": train.params, "opt_state": train.opt_state, "step": train.step, "variables": self.variables}

    def with_arrays(self, arrays: Mapping[str, PyTree]) -> "State":
        fields = {name: value for name, value in arrays.items() if name != "variables"}
        return State(self.train.replace(**fields), arrays["variables"])

    def bytes_per_param(self) -> float:
        leaves = jax.tree.leaves((self.train.params, self.train.opt_state), is_leaf=is_scaled)
        return sum(part.nbytes for leaf in leaves for part in parts_of(leaf).values()) / self.num_params()

    def num_params(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.train.params, is_leaf=is_scaled))


def create_state(
    task: Task, devices: Devices, adjust: Callable[[dict[str, PyTree]], dict[str, PyTree]] = dict
) -> State:
    """A new state on the devices. `adjust` may replace the initial `params` and `variables`."""
    initial = _initial(task)
    is_lazy = any(isinstance(leaf, Unread) for leaf in jax.tree.leaves(initial["params"]))
    initial = adjust(initial)
    params = initial.pop("params")
    params = _read_in_turn(task, devices, params) if is_lazy else devices.put_params(params)
    create = jax.jit(functools.partial(_train_state, task))
    types, structure = jax.tree.flatten(_placed(create.eval_shape(params), devices))
    compiled = jax.jit(
        lambda params: jax.tree.leaves(create(params)),
        out_shardings=[leaf.sharding for leaf in types],
        donate_argnums=0 if is_lazy else (),  # Those are in their final format, and must not be held twice.
    )
    return State(jax.tree.unflatten(structure, compiled(params)), devices.replicate(initial["variables"]))


def abstract_state(task: Task, devices: Devices) -> State:
    """The shapes, types and shardings of `create_state`'s result. No weights are read, and no moments are made."""
    types = _types(_initial(task))
    train = jax.eval_shape(functools.partial(_train_state, task), types["params"])
    variables = jax.tree.map(lambda leaf: leaf.update(sharding=devices.replicated), types["variables"])
    return State(_placed(train, devices), variables)


def _types(tree: PyTree) -> PyTree:
    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(np.shape(leaf), leaf.dtype if isinstance(leaf, Unread) else jax.typeof(leaf).dtype)

    return jax.tree.map(type_of, tree)


def _initial(task: Task) -> dict[str, PyTree]:
    return dict(zip(("params", "variables"), task.init_lazily(jax.random.key(task.config.seed)), strict=True))


def _read_in_turn(task: Task, devices: Devices, params: PyTree) -> PyTree:
    """Each parameter is sharded and quantized before the next is read, so the model is never whole in float32."""

    def load(leaf: Any, stored: Any) -> Any:
        array = devices.put_params(leaf.read() if isinstance(leaf, Unread) else leaf)
        return st.as_scaled_array(array, stored.format) if is_scaled(stored) else array.astype(stored.dtype)

    return jax.tree.map(load, params, jax.eval_shape(functools.partial(_train_state, task), _types(params)).params)


def _train_state(task: Task, params: PyTree) -> Any:
    tx = task.optimizer()
    try:
        if task.policy is not None:
            return st.TrainState.create(
                apply_fn=task.loss, params=params, tx=tx, policy=task.policy, frozen=task.frozen
            )
        if task.frozen:
            tx = optax.masked(tx, map_frozen(task, params, lambda _: False, lambda _: True))
    except ValueError as error:  # A policy or a pattern that doesn't suit the model; the library's message says why.
        raise UserError(str(error)) from error
    return PlainTrainState.create(apply_fn=task.loss, params=params, tx=tx).replace(step=np.int32(0))


def _placed(train: Any, devices: Devices) -> Any:
    """Adds shardings to a train state's types. A moment has its parameter's shape, and so is sharded like it."""
    shardings = st.shardings(train, jax.tree.map(lambda x: devices.param_sharding(x.shape), train, is_leaf=is_scaled))
    return jax.tree.map(lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), train, shardings)


def map_frozen(task: Task, tree: PyTree, frozen: Callable[[Any], Any], trained: Callable[[Any], Any]) -> PyTree:
    """Applies one of two functions to each leaf of a tree of plain arrays like the parameters'."""
    if not task.frozen:
        return jax.tree.map(trained, tree)

    def stored(params: PyTree) -> PyTree:
        options = {"tx": optax.identity(), "policy": "fp32", "frozen": task.frozen}
        return st.TrainState.create(apply_fn=task.loss, params=params, **options).params

    def apply(leaf: Any, parameter: Any) -> Any:
        return frozen(leaf) if is_scaled(parameter) and parameter.frozen else trained(leaf)

    return jax.tree.map(apply, tree, jax.eval_shape(stored, _types(tree)))
