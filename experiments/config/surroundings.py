"""The values outside a config that its functions and classes read, such as a dictionary beside a lambda."""

import argparse
import ast
import contextlib
import dataclasses
import dis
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

import jax
import numpy as np
from ml_collections import ConfigDict

from .records import captured, describe, shortened

_MAX_DEPTH = 8
_MAX_SHOWN_VALUES = 100
_PLAIN = (type(None), numbers.Number, str, os.PathLike, enum.Enum, np.ndarray, np.generic, np.dtype)
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


def surroundings(config: ConfigDict) -> dict[str, dict[str, Any]]:
    """For each field that holds code of the user's, what that code reads, by the way to it. A task is not searched."""
    found = {}
    for field, value in config.items():
        if field == "task" or _is_plain(value):
            continue
        values = dict(_read_by(value, "", set(), ()))
        if isinstance(value, FunctionType) and _is_users(value) and (source := _source(value)):
            values["its code"] = shortened(source)
        found[field] = {place.removeprefix("."): item for place, item in values.items()}
    return found


def _read_by(value: Any, place: str, named: set[str], above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """`named` has the names in the code that led here. They say which of an object's attributes matter."""
    if isinstance(value, jax.Array) and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = np.asarray(value)
    is_the_config = isinstance(value, ConfigDict) and "task" in value  # That is recorded field by field.
    if is_the_config or id(value) in above or len(above) == _MAX_DEPTH:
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


def _parts(value: Any, named: set[str]) -> dict[Any, Any]:
    if isinstance(value, Mapping | ConfigDict):
        return {"keys": list(map(str, value)), **dict(value.items())}
    if isinstance(value, list | tuple):
        return {"length": len(value), **dict(enumerate(value))}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType):
        return {value.__name__: value.__func__} | _attributes(value.__self__, [value.__func__])
    if isinstance(value, FunctionType):
        return _variables(value)
    if isinstance(value, type):
        members = {name: x for base in value.__mro__[::-1] if _is_users(base) for name, x in vars(base).items()}
        methods = {name: x for name, x in members.items() if isinstance(x, FunctionType)}
        return methods | _attributes(value, list(methods.values())) if _is_users(value) else {}
    if isinstance(value, ModuleType):
        return {name: x for name, x in vars(value).items() if name in named} if _is_users(value) else {}
    if callable(value) and _is_users(type(value)):
        return {"__call__": type(value).__call__} | _attributes(value, [type(value).__call__])
    holds_settings = isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value)
    if not holds_settings and not _is_users(type(value)):  # Such as a logger, or a mesh of devices.
        return {}
    attributes = _attributes(value, [])
    read = {name: x for name, x in attributes.items() if name in named}
    return read or (attributes if dataclasses.is_dataclass(value) else {})


def _variables(function: FunctionType) -> dict[str, Any]:
    """Its globals, closure and defaults. One that it changes itself, such as a cache, is state and not a setting."""
    if not _is_users(function):  # A library's closure, such as a schedule of Optax's, holds the user's numbers.
        return {name: x for name, x in captured(function).items() if name in function.__code__.co_freevars}
    loaded = {step.argval for step in _instructions(function.__code__) if step.opname == "LOAD_GLOBAL"}
    values = {name: x for name, x in function.__globals__.items() if name in loaded} | captured(function)
    changed = _changed_by(function.__code__)
    return {name: x for name, x in values.items() if name not in changed}


def _attributes(holder: Any, methods: list[Any]) -> dict[str, Any]:
    """Its public attributes, without those that the methods change."""
    changed: set[str] = set()
    for method in map(inspect.unwrap, methods):
        changed |= _changed_by(method.__code__) if isinstance(method, FunctionType) else set()
    return {name: x for name, x in getattr(holder, "__dict__", {}).items() if name[0] != "_" and name not in changed}


def _changed_by(code: CodeType) -> set[str]:
    """The variables and attributes that it assigns to, or alters as in `x[key] = ...` and `x.append(...)`."""
    steps = list(_instructions(code))
    names = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    # Every instruction of such an expression starts at the place in the source where its variable does.
    altering = {_start(step) for step in steps if _alters(step)}
    return names | {step.argval for step in steps if _names_something(step) and _start(step) in altering}


def _alters(step: dis.Instruction) -> bool:
    is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
    return step.opname in ("STORE_SUBSCR", "STORE_ATTR") or (is_attribute and step.argval in _MUTATORS)


def _names_something(step: dis.Instruction) -> bool:
    return step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR"))


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _names_in(code: CodeType) -> set[str]:
    return {step.argval for step in _instructions(code) if isinstance(step.argval, str)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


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


def _source(function: FunctionType) -> str | None:
    """Without comments or layout. config.json has a lambda's."""
    if function.__name__ != "<lambda>":
        with contextlib.suppress(OSError, SyntaxError):  # A function typed at a prompt has no source.
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return None
