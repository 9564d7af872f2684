"""Finds two runs of a sweep that would be the same, because nothing reads the fields in which they differ."""

import contextlib
import functools
import hashlib
import inspect
import io
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from ..config.loading import TASKS, field_value, task_class
from ..config.records import describe
from ..errors import UserError
from ..tasks.task import Task, Unread
from ..workdir.folder import CIRCUMSTANCES, LENGTH
from .planning import Run

# The driver reads these itself. Runs that differ in one of them need not be traced.
_ALWAYS_READ = {"task", "policy", "dataset", "seed", "batch_size", "accumulation_steps", "init_from"} | CIRCUMSTANCES
_READ_BY_OUR_TASKS = {"model", "optimizer"} | LENGTH


def refuse_twins(runs: Sequence[Run], new: Sequence[Run]) -> None:
    """Refuses if one of the `new` runs would repeat another run."""
    swept = list(dict.fromkeys(name for run in runs for name in run.overrides))
    values, read = {}, {}
    for run in runs:
        with run.config() as config:
            values[run] = {name: describe(field_value(config, name)) for name in swept}
            read[run] = {name for name in swept if _is_surely_read(name, config)}
    behaviour = functools.cache(_behaviour)
    for first, second in itertools.combinations(runs, 2):
        differing = [name for name in swept if values[first][name] != values[second][name]]
        is_suspect = differing and read[first].isdisjoint(differing) and (first in new or second in new)
        if is_suspect and behaviour(first) is not None and behaviour(first) == behaviour(second):
            raise UserError(
                f"The runs ({first.label}) and ({second.label}) would be the same: with their other settings, "
                f"{' and '.join(differing)} changes nothing. Remove one of them, or sweep a field that they read."
            )


def _is_surely_read(name: str, config: ConfigDict) -> bool:
    kind = task_class(config)
    if name in _ALWAYS_READ or name in kind.resumable_fields:
        return True
    if config.task in TASKS:
        return name in _READ_BY_OUR_TASKS or (name == "learning_rate" and not callable(config.get("optimizer")))
    # A user's task may read it where no trace goes, as in `finish`.
    try:
        return any(
            name.rpartition(".")[2] in inspect.getsource(base) for base in kind.__mro__ if base not in Task.__mro__
        )
    except (OSError, TypeError):
        return True


def _behaviour(run: Run) -> str | None:
    """A digest of the run's data, its first weights and its traced functions. None if the run is going to fail."""
    try:
        with run.config() as config, contextlib.redirect_stdout(io.StringIO()):
            facts = _facts(task_class(config)(config))
    except Exception:  # It is reported in its turn, and doesn't stop the other runs.
        return None
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(facts):
        is_array = isinstance(leaf, np.ndarray | jax.Array) and not jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        digest.update(np.asarray(leaf).tobytes() if is_array else repr(leaf).encode())
    return digest.hexdigest()


def _facts(task: Task) -> list[Any]:
    key = jax.random.key(task.config.seed)
    params, variables = task.init_lazily(key)
    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    batch, held_out = task.train_batch(0), list(task.eval_batches(task.config.batch_size))
    optimizer = task.optimizer()

    def step(params: Any, variables: Any, batch: Any, held_out: Any, key: jax.Array) -> Any:
        update = optimizer.update(params, optimizer.init(params), params)
        return update, task.loss(params, variables, batch, key), task.evaluate(params, variables, held_out)

    program = jax.jit(step).lower(types, variables, batch, held_out[0], key).as_text()
    weights = [leaf for leaf in jax.tree.leaves(params) if not isinstance(leaf, Unread)]
    settings = (task.total_steps, task.eval_every_steps, repr(task.policy), task.frozen, task.input_digests())
    return [program, weights, variables, batch, held_out, settings]
