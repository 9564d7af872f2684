"""Reads a JSON-lines file of documents and conversations."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError, suggest
from .text import load_text, normalized

Message = dict[str, Any]

_SUFFIXES = {".jsonl", ".ndjson", ".jsonlines", ".json"}
_DEFAULT_FIELDS = ("messages", "text")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any = None


def load_dataset(dataset: str, encoding: str, text_field: str) -> str | dict[int, str | Conversation]:
    """A file's text; or, if its name or a `text_field` says that it is JSON lines, what each line holds."""
    is_named_so = not _SUFFIXES.isdisjoint(Path(dataset.lower()).suffixes)
    text = load_text(dataset, encoding, gunzip=is_named_so or bool(text_field))
    return _records(text, dataset, text_field) if is_named_so or (text_field and re.match(r"\s*\{", text)) else text


def _records(text: str, dataset: str, text_field: str) -> dict[int, str | Conversation]:
    """By line number. Blank lines and blank documents are left out."""
    records = {}
    # Not `splitlines`, which would also cut at separators that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with blamed_on_line(dataset, number):
                # Files that were joined with `cat` keep their byte order marks.
                record = _record(_parse(line.removeprefix("\ufeff")), text_field)
            if isinstance(record, Conversation) or record.strip():
                records[number] = record
    if not records:
        raise UserError(f"Every document in {dataset} is blank. Is the text in another field? Set text_field to it.")
    return records


@contextlib.contextmanager
def blamed_on_line(dataset: str, number: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{dataset}, line {number}: {error}") from error


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _parse(line: str) -> dict[str, Any]:
    advice = 'Each line must be one whole object, such as {"text": "..."}. `jq -c ".[]"` converts a JSON array.'
    try:
        fields = json.loads(line, object_pairs_hook=_unique_fields)
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{error.object[error.start]!a} is half of a character. Complete it or remove it.") from error
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"This is not JSON ({cause}). {advice}") from error
    if not isinstance(fields, dict):
        raise UserError(f"This is {_shown(fields)}, not an object. {advice}")
    return fields


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise UserError(f"The field {name!r} appears twice in one object. Keep one.")
        fields[name] = value
    return fields


def _record(fields: dict[str, Any], text_field: str) -> str | Conversation:
    wanted = (text_field,) if text_field else _DEFAULT_FIELDS
    name = next((name for name in wanted if fields.get(name) is not None), None)
    if name is None:
        present = ", ".join(name for name, value in fields.items() if value is not None) or "none"
        raise UserError(
            f"There is no {' or '.join(map(repr, wanted))} here. Mend the line, or set --config.text_field to "
            f"the field that holds the text. This line has: {present}."
        )
    if isinstance(fields[name], str) and name != "messages":
        return normalized(fields[name])
    if not isinstance(fields[name], list):
        kinds = "a list of messages" if name == "messages" else "a string, or a list of messages"
        raise UserError(f"{name!r} is {_shown(fields[name])}. It must be {kinds}.")
    messages = list(map(_message, fields[name]))
    if not any(map(is_learned, messages)):
        raise UserError("The conversation has no assistant's turn to learn. Add one, or remove the line.")
    return Conversation(messages, fields.get("tools"))


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or "role" not in message:
        raise UserError(f'{_shown(message)} is not a message, such as {{"role": "user", "content": "..."}}.')
    if message["role"] not in _ROLES:
        raise UserError(f"The role {message['role']!r} is unknown. {suggest(message['role'], _ROLES)}")
    if message.get("weight") not in (None, 0, 1):
        raise UserError(f"A message has the weight {_shown(message['weight'])}. It must be 1, or 0 to skip the turn.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"A message's content is {_shown(content)}. It must be text.")
    # Tables that are saved as JSON fill absent fields with null, and templates test only for presence.
    return {name: value for name, value in message.items() if value is not None} | {"content": normalized(content)}


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
