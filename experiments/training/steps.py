"""The compiled functions of a run's state."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

import scaled_training as st

from ..tasks.task import Aux, Batch, PyTree, Task
from ..workdir.tensors import is_scaled
from .allocator import release_freed_memory
from .devices import Devices
from .state import State, map_frozen


class Steps:
    """Trains and evaluates a task on some devices."""

    def __init__(self, task: Task, devices: Devices) -> None:
        self.task = task
        self.devices = devices
        self.accumulation_steps = task.config.accumulation_steps
        self.micro_batch_size = task.config.batch_size // self.accumulation_steps
        self._evaluate = jax.jit(task.under_policy(self._batch_averages))

    def train_batch(self, step: int) -> Batch:
        """A step's batch on the devices, with a leading axis of micro-batches."""
        batch = self.task.train_batch(step)
        shape = (self.accumulation_steps, self.micro_batch_size)
        return self.devices.put_batch({name: x.reshape(shape + x.shape[1:]) for name, x in batch.items()}, axis=1)

    def loss(self, params: PyTree, variables: PyTree, batch: Batch, key: jax.Array) -> tuple[jax.Array, Aux]:
        if self.task.policy is None:  # Under a policy, frozen parameters stop their own gradients.
            params = map_frozen(self.task, params, jax.lax.stop_gradient, lambda leaf: leaf)
        return self.task.loss(self.devices.gather(params), variables, batch, key)

    def keys(self, step: jax.Array | int) -> jax.Array:
        """A random key for each micro-batch of a step."""
        training_key = jax.random.key(self.task.config.seed ^ 0x5EED5EED)  # Unrelated to the key of `Task.init`.
        return jax.random.split(jax.random.fold_in(training_key, step), self.accumulation_steps)

    def train_step(self, state: State, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
        """One update. Its metrics include `loss`, and `finite`: whether the step was usable."""
        grads, variables, metrics = self._gradients(state, batch)
        new = State(state.train.apply_gradients(grads=grads), variables)
        finite = jnp.isfinite(metrics["loss"]) & (new.skipped_steps == state.skipped_steps)
        # A skipped step must not poison the batch statistics either.
        variables = jax.tree.map(functools.partial(jnp.where, finite), variables, state.variables)
        return new._replace(variables=variables), metrics | {"finite": finite}

    def compile_train_step(self, state: State, batch: Batch) -> jax.stages.Compiled:
        """`train_step`, reusing the state's memory. It refuses a state of another type, so it can't compile again."""
        shardings = (jax.tree.map(lambda leaf: leaf.sharding, state), self.devices.replicated)
        compiled = jax.jit(self.train_step, donate_argnums=0, out_shardings=shardings).lower(state, batch).compile()
        release_freed_memory()
        return compiled

    def _gradients(self, state: State, batch: Batch) -> tuple[PyTree, PyTree, dict[str, jax.Array]]:
        if self.task.policy is None:
            value_and_grad = jax.value_and_grad(self.loss, has_aux=True)
        else:
            value_and_grad = st.value_and_grad(self.loss, has_aux=True, policy=self.task.policy)

        def micro_step(variables: PyTree, inputs: tuple[Batch, jax.Array]) -> tuple[PyTree, PyTree, dict[str, Any]]:
            (loss, aux), grads = value_and_grad(state.train.params, variables, *inputs)
            return grads, variables if aux.variables is None else aux.variables, {"loss": loss, **aux.metrics}

        inputs = (batch, self.keys(state.train.step))
        if self.accumulation_steps == 1:
            return micro_step(state.variables, jax.tree.map(lambda x: x[0], inputs))

        def add(total: jax.Array | None, grad: jax.Array) -> jax.Array | None:
            return None if total is None else total + grad / self.accumulation_steps

        def accumulate(carry: tuple[PyTree, PyTree], inputs: tuple[Batch, jax.Array]) -> tuple[Any, dict[str, Any]]:
            grads, variables, metrics = micro_step(carry[1], inputs)
            return (jax.tree.map(add, carry[0], grads, is_leaf=_is_none), variables), metrics

        zeros = jax.tree.map(lambda p: jnp.zeros(p.shape, p.dtype), state.train.params, is_leaf=is_scaled)
        # A total for the frozen parameters would take four bytes for each.
        totals = map_frozen(self.task, zeros, lambda _: None, lambda zero: zero)
        (totals, variables), metrics = jax.lax.scan(accumulate, (totals, state.variables), inputs)
        grads = jax.tree.map(lambda total, zero: zero if total is None else total, totals, zeros, is_leaf=_is_none)
        return grads, variables, jax.tree.map(jnp.mean, metrics)

    def evaluate(self, state: State) -> dict[str, float]:
        """The `test_*` metrics over every held-out example."""
        batches = [
            self._evaluate(state.train.params, state.variables, *self._padded(batch))
            for batch in self.task.eval_batches(self.micro_batch_size)
        ]
        metrics = {f"test_{name}": _mean(batch[name] for batch in batches) for name in batches[0]}
        return metrics | self.task.derived_metrics(metrics)

    def _batch_averages(self, params: PyTree, variables: PyTree, batch: Batch, mask: jax.Array) -> dict[str, Average]:
        values = self.task.evaluate(self.devices.gather(params), variables, batch)
        return {name: Average.from_model_output(value.astype(jnp.float32), mask) for name, value in values.items()}

    def _padded(self, batch: Mapping[str, np.ndarray]) -> tuple[Batch, jax.Array]:
        """Fills a short batch with repeats of its own rows, which can't move a scale, and masks them."""
        size = len(next(iter(batch.values())))
        rows = np.arange(self.micro_batch_size)
        padded = self.devices.put_batch({name: array[rows % size] for name, array in batch.items()})
        return padded, self.devices.put_batch({"mask": rows < size})["mask"]


def _is_none(x: Any) -> bool:
    return x is None


def _mean(averages: Iterable[Average]) -> float:
    # Merged on the host in float64, so that 963 of 1,000 reads 0.963.
    on_host = (jax.tree.map(np.float64, average) for average in jax.device_get(list(averages)))
    with np.errstate(invalid="ignore"):
        merged = functools.reduce(Average.merge, on_host)
    return float(merged.total / merged.count)
