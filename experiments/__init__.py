"""The experiment driver: command line, training loop, workdir, sweeps, data and tasks."""

import importlib
from typing import Any

# Each name's module is imported on first use, so that `--help` doesn't wait for Orbax and Matplotlib.
_EXPORTS = {
    "Aux": "tasks.task",
    "Diverged": "errors",
    "Input": "tasks.task",
    "Interrupted": "errors",
    "Missing": "errors",
    "Task": "tasks.task",
    "Unread": "tasks.task",
    "UserError": "errors",
    "load_config": "config.loading",
    "load_params": "workdir.restoring",
    "load_variables": "workdir.restoring",
    "train_and_evaluate": "training.train",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_EXPORTS[name]}", __name__), name)
