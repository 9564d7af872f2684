"""The fields that the training loop reads, whatever the task."""

from typing import Any

from ml_collections import ConfigDict, FieldReference


def name_or_object(name: str | int) -> Any:
    """A field that holds a name or a number, and that a config file may also set to a Python object."""
    return FieldReference(name, field_type=object)


def base_config(*, task: str, dataset: str, learning_rate: float, batch_size: int) -> ConfigDict:
    """An unlocked config. Add the task's own fields, then return `config.lock()` so that typos are refused."""
    config = ConfigDict()
    config.task = name_or_object(task)
    config.policy = name_or_object("fp16")
    config.dataset = dataset
    config.learning_rate = learning_rate
    config.batch_size = batch_size
    config.accumulation_steps = 1
    config.seed = 0
    config.init_from = ""
    config.sharding = "data"
    config.log_every_steps = 50
    config.checkpoint_every_steps = 500
    config.keep_checkpoints = 3
    config.max_nonfinite_steps = 20
    config.report = True
    return config
