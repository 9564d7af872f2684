"""From a config to its task's class, and to the checks of its fields."""

import contextlib
import importlib

from ml_collections import ConfigDict

from ..config.fields import one_of
from ..config.loading import field_value
from ..errors import Missing
from ..workdir.buckets import as_path, explaining_storage
from .task import Task

TASKS = {"image": (".image.task", "ImageTask"), "language": (".language.task", "LanguageTask")}


def task_class(config: ConfigDict) -> type[Task]:
    task = field_value(config, "task")
    if isinstance(task, type) and issubclass(task, Task):
        return task
    one_of(TASKS)("task", task)
    module, name = TASKS[task]
    return getattr(importlib.import_module(module, __package__), name)


def check_config(config: ConfigDict, *, inputs_may_be_gone: bool = False) -> None:
    """Raises UserError for any bad value that can be found without loading data.

    A run that has begun may do without an input, and says so later if it can't.
    """
    task = task_class(config)
    for name, field in task.config_fields(config).items():
        value = field_value(config, name)
        is_unset = value is None and field.default is None
        if field.check and not is_unset:
            field.check(name, value)
    with contextlib.suppress(Missing) if inputs_may_be_gone else contextlib.nullcontext(), explaining_storage():
        task.check_config(config)
        if config.init_from and not as_path(config.init_from).is_dir():
            raise Missing(f"init_from is {config.init_from}, which is not a folder. Give a workdir or a checkpoint.")
