"""A config's values as JSON data that is the same in every process that loads the config."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import linecache
import math
import numbers
import os
import re
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import scaled_training as st

_MAX_DEPTH = 4  # Of functions that capture functions, which may be themselves.
_MAX_CAPTURED_CHARACTERS = 200


def record(value: Any) -> Any:
    """For config.json. Of what a function captures it shows the numbers alone: a list or a cache may change."""
    return Recorder(numbers.Number).record(value)


def describe(value: Any) -> Any:
    """For telling a sweep's runs apart: like `record`, with all that a function, class or object captures."""
    return Recorder(object).record(value)


def policy_label(policy: st.Policy | None) -> str:
    if policy and policy.tuned_for:
        return f"{policy.name} ({policy.operands} operands, for {policy.tuned_for})"
    return policy.name if policy else "none"


def captured(function: FunctionType) -> dict[str, Any]:
    """A function's default arguments, the variables that it closes over, and the global numbers that it names."""
    code = function.__code__
    values = {name: x for name in code.co_names if isinstance(x := function.__globals__.get(name), numbers.Number)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    defaults = function.__defaults__ or ()
    values |= zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    return values | (function.__kwdefaults__ or {})


@dataclasses.dataclass(frozen=True)
class Recorder:
    shown: type  # The captured values to show.
    depth: int = 0

    def record(self, value: Any) -> Any:
        if isinstance(value, ConfigDict | Mapping):
            return {str(key): self.record(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.record(item) for item in value]
        if isinstance(value, np.generic | np.ndarray):
            return self.record(value.tolist())
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, st.Policy):  # A run may move to another chip. A sweep may compare two.
            return repr(value) if self.shown is object else re.sub(r"auto\('.*?'\)", "auto()", repr(value))
        if isinstance(value, functools.partial):
            return _call(self.record(value.func), self.record(value.args), self.record(value.keywords))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
            return _call(type(value).__qualname__, [], self.record(fields))
        return self.record_object(value)

    def record_object(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(map(self.record, value), key=str)
        details = self._details(value)
        if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
            return f"{_call('lambda', [], details)}: {_body(value)}"
        return _call(name_of_object(value), [], details) if details else name_of_object(value)

    def _details(self, value: Any) -> dict[str, Any]:
        """What tells apart two objects of one name, such as the functions that one factory makes."""
        if self.depth == _MAX_DEPTH:
            return {}
        is_local = "<" in getattr(value, "__qualname__", "")
        values: dict[str, Any] = {}
        if isinstance(value, FunctionType):
            values = captured(value) if is_local else {}
        elif self.shown is object and isinstance(value, MethodType):
            values = {"self": value.__self__}
        elif self.shown is object and isinstance(value, type) and is_local:
            for name, member in vars(value).items():
                if isinstance(member, FunctionType) and _is_own_method(value, member):
                    values |= captured(inspect.unwrap(member))
                elif not name.startswith("_") and not hasattr(member, "__get__"):
                    values[name] = member
        elif self.shown is object and type(value).__repr__ is object.__repr__:
            values = getattr(value, "__dict__", {})
        inner = Recorder(self.shown, self.depth + 1)
        return {
            name: shortened(inner.record(on_host(item)))
            for name, item in sorted(values.items())
            if isinstance(item, self.shown) and not is_the_config(item)
        }


def _is_own_method(owner: type, member: FunctionType) -> bool:
    return inspect.unwrap(member).__code__.co_qualname.startswith(owner.__qualname__)


def name_of_object(value: Any) -> str:
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def is_the_config(value: Any) -> bool:
    """A function may read the run's own config, which is recorded field by field."""
    return isinstance(value, ConfigDict) and "task" in value


def on_host(value: Any) -> Any:
    is_numeric = isinstance(value, jax.Array) and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(value) if is_numeric else value


def _body(function: FunctionType) -> str:
    """The source of a lambda's expression, without what shares its lines."""
    code = function.__code__
    spans: list[Any] = [span for span in code.co_positions() if None not in span and span[2:] != (0, 0)]
    if not spans:
        return "..."
    first, start = min((span[0], span[2]) for span in spans)
    last, end = max((span[1], span[3]) for span in spans)
    linecache.checkcache(code.co_filename)
    lines = [linecache.getline(code.co_filename, number).encode() for number in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    return " ".join(b"".join(lines)[start:].decode(errors="replace").split())


def shortened(recorded: Any) -> Any:
    text = str(recorded)
    return recorded if len(text) <= _MAX_CAPTURED_CHARACTERS else hashlib.sha256(text.encode()).hexdigest()[:12]


def _call(name: str, args: list[Any], keywords: Mapping[str, Any]) -> str:
    return f"{name}({', '.join([*map(str, args), *(f'{key}={item}' for key, item in keywords.items())])})"
