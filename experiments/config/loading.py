"""Loading configs, and overriding their fields."""

import contextlib
import copy
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from ml_collections import ConfigDict, FieldReference, FrozenConfigDict

from ..errors import UserError, suggest


def shipped_configs() -> dict[str, Path]:
    folder = Path(__file__).resolve().parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_config(source: str | os.PathLike[str], **overrides: Any) -> ConfigDict:
    """The config of a Python file, or of a shipped config's bare name, with some fields replaced."""
    module = load_config_file(source)
    config = config_of(module)
    others = [vars(other) for other in list(sys.modules.values()) if type(other) is ModuleType and other is not module]
    if any(value is config for names in others for value in list(names.values())):
        config = copy.deepcopy(config)  # The file runs anew for each call, but a module that it imports does not.
    override(config, overrides)
    return config


def load_config_file(source: str | os.PathLike[str]) -> ModuleType:
    shipped = shipped_configs()
    path = shipped.get(os.fspath(source), Path(source).expanduser())
    if not path.is_file():
        raise UserError(
            f"The config {source} is not a file. Give the path of a .py file, or a shipped config's name. "
            + suggest(path.stem, shipped)
        )
    if path.suffix.lower() != ".py":
        raise UserError(f"The config {source} must be a .py file that defines get_config().")
    folder = str(path.resolve().parent)
    if folder not in sys.path and path.resolve() not in shipped.values():
        sys.path.append(folder)  # A config may import the files beside it.
    module = ModuleType(f"_config_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    with blamed_on(module):
        # Not imported: Python's bytecode cache misses an edit that keeps the size, made within a second.
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    return module


def config_of(module: ModuleType) -> ConfigDict:
    if not callable(getattr(module, "get_config", None)):
        raise UserError(f"{module.__file__} must define get_config(), which returns a ConfigDict.")
    with blamed_on(module):
        config = module.get_config()
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {module.__file__} returned {type(config).__name__}: return the ConfigDict.")
    return config


@contextlib.contextmanager
def blamed_on(module: ModuleType) -> Iterator[None]:
    """Turns an exception from a config file's code into a message with the file and the line."""
    try:
        yield
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module.__file__
        ]
        place = f"{module.__file__}, line {lines[-1]}" if lines else module.__file__
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        if "config is locked" in cause:
            field = re.search(r'Key "(.*?)"', cause)
            close = re.search(r'Did you mean "(.*?)"', cause)
            cause = f"The config has no field {field[1] if field else 'of that name'}. "
            cause += f"Did you mean {close[1]}? " if close else ""
            cause += "To add a field of your own, set it inside `with config.unlocked():`."
        raise UserError(f"{place}: {cause}") from error


def field_value(config: ConfigDict, name: str) -> Any:
    """The value of a field, which may be nested: `model_args.width`."""
    value, known = config, ""
    for part in name.split("."):
        fields = list(value) if isinstance(value, ConfigDict) else []
        if part not in fields:
            hint = suggest(name, [known + field for field in fields]) if fields else f"{known[:-1]} has no fields."
            raise UserError(f"The config has no field {name}. {hint}")
        value, known = value[part], f"{known}{part}."
    return value


def field_type(config: ConfigDict, name: str) -> type:
    """The type of a field's value, or the declared type of a placeholder that has no value yet."""
    value = field_value(config, name)
    if value is not None:
        return type(value)
    owner, last = _owner(config, name)
    return owner.get_type(last)


def _owner(config: ConfigDict, name: str) -> tuple[ConfigDict, str]:
    """The config or nested config that holds a field, and the field's name in it."""
    parent, _, last = name.rpartition(".")
    return field_value(config, parent) if parent else config, last


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Sets fields in place, so that references to them and functions that read the config see the new values."""
    for name, value in overrides.items():
        current = field_value(config, name)
        owner, last = _owner(config, name)
        value = value.item() if isinstance(value, np.generic) else value
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = float(value) if isinstance(current, float) and type(value) is int else value
        if owner.get_type(last) is not object and not _same_kind(value, current):
            raise UserError(f"{name} must be of type {type(current).__name__}, not {value!r}.")
        with owner.ignore_type():
            owner[last] = ConfigDict(value) if isinstance(value, dict) and isinstance(current, ConfigDict) else value


@contextlib.contextmanager
def overridden(config: ConfigDict, overrides: Mapping[str, Any]) -> Iterator[None]:
    """`override`, for the length of a block. Whatever else the block changes in the config is undone too."""
    with _undoing(config):
        override(config, overrides)
        yield


@contextlib.contextmanager
def _undoing(config: ConfigDict) -> Iterator[None]:
    fields = dict(config.items(preserve_field_references=True))
    # Setting a field alters its reference, which other fields hold too.
    before = {name: copy.copy(x) if isinstance(x, FieldReference) else x for name, x in fields.items()}
    with contextlib.ExitStack() as nested:
        for value in config.values():
            if isinstance(value, ConfigDict) and not isinstance(value, FrozenConfigDict):
                nested.enter_context(_undoing(value))
        try:
            yield
        finally:
            with config.unlocked(), config.ignore_type():
                for name in list(config):
                    del config[name]
                for name, field in fields.items():
                    if isinstance(field, FieldReference):
                        field.__setstate__(vars(before[name]))
                    config[name] = field


def _same_kind(value: Any, current: Any) -> bool:
    return type(value) is type(current) or not isinstance(current, bool | int | float | str)
