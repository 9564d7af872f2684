"""The JSON values of a record: parsing them, reading them as text, and showing them in a message."""

import contextlib
import json
import math
from collections.abc import Callable
from typing import Any, Self

from ....errors import UserError

MAX_DEPTH = 64

Fields = dict[str, Any]


class WrittenNumber(float):
    """It keeps its spelling, so that the answer 1.10 is not learned as 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def unique_fields(pairs: list[tuple[str, Any]]) -> Fields:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise UserError(f"The field {name!r} appears twice. Keep one.")
        fields[name] = value
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=unique_fields, parse_float=WrittenNumber)


def check_depth(value: Any, levels: int = MAX_DEPTH) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise UserError(f"It is nested over {MAX_DEPTH} levels deep. Flatten it, or remove the record.")
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, levels - 1)


def parsed(value: Any, name: str, kind: type) -> Any:
    """A list or an object, which tables and OpenAI's API often hold as a string of JSON."""
    result = value
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            result = DECODER.decode(value)
        check_depth(result)
    if not isinstance(result, kind):
        wanted = "a list" if kind is list else "an object"
        raise UserError(f"{name} is {shown(value)}. It must be {wanted}, or a string of JSON that holds one.")
    return result


def as_text(value: Any, name: str) -> str:
    """A string, or a number as it was written."""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, str) or type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise UserError(f"{name} is {shown(value)}. It must be text.")


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """JSON data with `change` applied to each of its strings, keys included."""
    if isinstance(value, dict):
        return {change(key): map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
