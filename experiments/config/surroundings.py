"""The values outside a config that its functions and classes read, such as a dictionary beside a lambda."""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import os
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import scaled_training as st

from .records import captured, describe, is_the_config, on_host, shortened

_MAX_DEPTH = 8
_MAX_SHOWN_VALUES = 100
_PLAIN = (type(None), numbers.Number, str, os.PathLike, enum.Enum, np.ndarray, np.generic, np.dtype, st.Policy)

# Each field and variable that has changed during a run. It outlives that run: a sweep's next one finds a cache full.
_state: set[tuple[str, str]] = set()


class Surroundings:
    """Make it before a run calls the config's code. A task is not searched."""

    def __init__(self, config: ConfigDict) -> None:
        self._code = {field: x for field, x in config.items() if field != "task" and not _is_plain(x)}
        self._at_start = {field: _variables(x) for field, x in self._code.items()}

    def settings(self) -> dict[str, dict[str, Any]]:
        """For each field that holds code, what that code reads. What a run changes, such as a cache, is left out."""
        settings = {}
        for field, before in self._at_start.items():
            now = _variables(self._code[field])
            _state.update((field, name) for name in before if now.get(name) != before[name])
            settings[field] = {name: x for name, x in before.items() if (field, name) not in _state}
        return settings


def _variables(code: Any) -> dict[str, Any]:
    values = {place.removeprefix("."): x for place, x in _read_by(code, "", set(), ())}
    if isinstance(code, FunctionType) and _is_users(code) and code.__name__ != "<lambda>":  # config.json has a lambda.
        with contextlib.suppress(OSError, SyntaxError):  # A function typed at a prompt has no source.
            values["its code"] = shortened(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    return values


def _read_by(value: Any, place: str, named: set[str], above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """`named` has the names in the code that led here. They say which of an object's attributes matter."""
    value = on_host(value)
    if is_the_config(value) or id(value) in above or len(above) == _MAX_DEPTH:
        return
    if isinstance(value, np.ndarray) and value.size > _MAX_SHOWN_VALUES and not value.dtype.hasobject:
        value = hashlib.sha256(value.tobytes()).hexdigest()
    if _is_plain(value):
        yield place, shortened(describe(value))
        return
    if isinstance(value, FunctionType):
        value = inspect.unwrap(value)
        named = _names_in(value.__code__) if isinstance(value, FunctionType) else set()
    for name, part in _parts(value, named).items():
        yield from _read_by(part, f"{place}.{name}", named, (*above, id(value)))


def _parts(value: Any, named: set[str]) -> Mapping[Any, Any]:
    if isinstance(value, Mapping | ConfigDict):
        return {"keys": list(map(str, value)), **dict(value.items())}
    if isinstance(value, list | tuple):
        return {"length": len(value), **dict(enumerate(value))}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType):
        return {value.__name__: value.__func__} | _attributes(value.__self__)
    if isinstance(value, FunctionType) and _is_users(value):
        return _only(named, value.__globals__) | captured(value)
    if isinstance(value, FunctionType):  # A library's closure, such as a schedule of Optax's, holds the user's numbers.
        return _only(set(value.__code__.co_freevars), captured(value))
    if isinstance(value, type):
        members = {name: x for base in value.__mro__[::-1] if _is_users(base) for name, x in vars(base).items()}
        methods = {name: x for name, x in members.items() if isinstance(x, FunctionType)}
        return methods | _attributes(value) if _is_users(value) else {}
    if isinstance(value, ModuleType):
        return _only(named, vars(value)) if _is_users(value) else {}
    if callable(value) and _is_users(type(value)):
        return {"__call__": type(value).__call__} | _attributes(value)
    if dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | SimpleNamespace):
        return _only(named, _attributes(value)) or _attributes(value)  # All are read by `**vars(ARGS)`.
    return _only(named, _attributes(value)) if _is_users(type(value)) else {}  # A logger or a mesh holds no settings.


def _attributes(holder: Any) -> dict[str, Any]:
    return {name: x for name, x in getattr(holder, "__dict__", {}).items() if not name.startswith("_")}


def _only(names: set[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in values.items() if name in names}


def _names_in(code: CodeType) -> set[str]:
    """With those in its inner functions and comprehensions, which `inspect.getclosurevars` misses."""
    strings = {constant for constant in code.co_consts if isinstance(constant, str)}  # as in getattr(ARGS, "b1")
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return strings.union(code.co_names, *inner)


def _is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Mapping | ConfigDict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return depth < _MAX_DEPTH and all(_is_plain(item, depth + 1) for item in value)
    return isinstance(value, _PLAIN)


def _is_users(code: FunctionType | type | ModuleType) -> bool:
    """Rather than Python's, an installed library's or this package's."""
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__ or ""
    if name.partition(".")[0] in {*sys.stdlib_module_names, "scaled_training"}:
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
