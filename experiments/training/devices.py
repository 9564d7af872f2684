"""The devices of a run: where the state and the batches go."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from ..errors import UserError
from ..tasks.task import PyTree

NO_SHARED_TUNING = "--xla_gpu_shard_autotuning=false"
_AXIS = "data"


class Devices:
    """A one-axis mesh. Batches are split along it; so is the state, if `config.sharding` is `fsdp`."""

    def __init__(self, config: ConfigDict, devices: Sequence[jax.Device] | None = None) -> None:
        self.mesh = Mesh(np.array(devices or jax.devices()), (_AXIS,), axis_types=(AxisType.Auto,))
        self.count = self.mesh.size
        self.fsdp = config.sharding == "fsdp" and self.count > 1
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        parts = self.count * config.accumulation_steps
        if config.batch_size % parts:
            lower = config.batch_size // parts * parts
            among = [f"{self.count} devices"] * (self.count > 1)
            among += [f"{config.accumulation_steps} accumulation steps"] * (config.accumulation_steps > 1)
            raise UserError(
                f"batch_size {config.batch_size} does not divide evenly among {' times '.join(among)}. "
                f"Use a multiple of {parts}, such as {f'{lower} or ' if lower else ''}{lower + parts}."
            )

    def param_sharding(self, shape: Sequence[int]) -> NamedSharding:
        """Under FSDP, splits the first axis that divides. Blocks run along the last, so it is the last resort."""
        for axis, size in enumerate(shape):
            if self.fsdp and size % self.count == 0:
                return self._along(axis)
        return self.replicated

    def put_params(self, params: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: put(leaf, self.param_sharding(leaf.shape)), params)

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: put(leaf, self.replicated), tree)

    def put_batch(self, batch: Mapping[str, np.ndarray], axis: int = 0) -> dict[str, jax.Array]:
        """Each process feeds only the rows of its own devices."""
        return {name: put(array, self._along(axis)) for name, array in batch.items()}

    def gather(self, params: PyTree) -> PyTree:
        """Whole parameters on every device. Inside `autoscale` it is their quantized data that moves."""
        if not self.fsdp:
            return params
        return jax.tree.map(lambda leaf: _gather(leaf, self.replicated, self.param_sharding(leaf.shape)), params)

    def to_local_device(self, tree: PyTree) -> PyTree:
        """Whole arrays on one of this process's devices. Every process must call it."""
        whole = jax.jit(lambda leaves: leaves, out_shardings=self.replicated)(tree) if self.fsdp else tree
        return jax.tree.map(lambda leaf: leaf.addressable_data(0), whole)

    def largest(self, number: int) -> jax.Array:
        """The largest of the processes' numbers, without waiting for it. Every process must call it."""
        return _largest(put(np.full(self.count, number, np.int32), self._along(0)))

    def _along(self, axis: int) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, _AXIS))


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    """Places an array that every process holds whole."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    # Across processes, device_put would first send the whole array around to check that the copies are equal.
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


_largest = jax.jit(jax.numpy.max)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather(leaf: jax.Array, whole: NamedSharding, split: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(leaf, whole)


# A constraint's own transpose would keep the whole gradient on every device.
_gather.defvjp(
    lambda leaf, whole, split: (jax.lax.with_sharding_constraint(leaf, whole), None),
    lambda whole, split, _, gradient: (jax.lax.with_sharding_constraint(gradient, split),),
)


def avoid_waiting_on_a_cache() -> None:
    """Turns the compilation cache off where a process that misses it would wait for one that hits it.

    XLA shares out the tuning of GPU kernels among the processes, and waits a day for the share of one that compiles
    nothing. On CPUs under JAX 0.12, a cached collective can wait forever for a fresh one.
    """
    if jax.process_count() == 1:
        return
    tunes_alone = NO_SHARED_TUNING in os.environ.get("XLA_FLAGS", "")
    if jax.default_backend() == "cpu" or (jax.default_backend() == "gpu" and not tunes_alone):
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
