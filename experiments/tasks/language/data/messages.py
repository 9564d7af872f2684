"""Brings a conversation's turns, in OpenAI's or ShareGPT's spelling, into the one form that chat templates read."""

import json
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from ....errors import UserError, suggest
from .text import normalized

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_LEARNING_FLAGS = ("weight", "train", "training")
_PARTIAL_LEARNING = ("train_detail", "training_detail")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Conversation(NamedTuple):
    messages: list[Message]  # Each has a `role` and a `content`, and a `weight` of 0 if it is not to be learned.
    variables: dict[str, Any]  # What else the template is given, such as `tools`.


class UnusableTemplate(UserError):
    """The fault is the chat template's, so skipping the record would not help."""


def conversation(turns: list[Any], system_prompt: str, variables: dict[str, Any]) -> Conversation:
    messages = list(map(_message, turns))
    if not any(map(is_learned, messages)):
        raise UserError("The conversation has no assistant's turn to learn. Add one, or remove the record.")
    if system_prompt:
        opening = {"role": "system", "content": normalized(system_prompt)}
        if messages[0]["role"] == "system":  # Most templates show only one.
            prompts = dict.fromkeys([opening["content"], messages.pop(0)["content"]])
            opening["content"] = "\n\n".join(filter(None, prompts))
        messages.insert(0, opening)
    return Conversation(*map_strings(_composed, [messages, variables]))


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """JSON data with `change` applied to each of its strings, keys included."""
    if isinstance(value, dict):
        return {change(key): map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def parsed(value: Any, name: str, kind: type) -> Any:
    """A list or an object, which tables and OpenAI's API often hold as a string of JSON."""
    try:
        result = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        result = None
    if not isinstance(result, kind):
        wanted = "a list" if kind is list else "an object"
        raise UserError(f"{name} is {shown(value)}. It must be {wanted}, or a string of JSON that holds one.")
    return result


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _message(turn: Any) -> Message:
    # Tables fill absent fields with null, and templates test only for presence.
    message = {name: value for name, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    speaker = message.pop("role" if "role" in message else "from", None)
    if not isinstance(speaker, str):
        raise UserError(f'{shown(turn)} is not a message, such as {{"role": "user", "content": "..."}}.')
    message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if message["role"] not in _ROLES:
        raise UserError(f"The role {speaker!r} is unknown. {suggest(speaker, [*_ROLES, *_SHAREGPT_ROLES])}")
    content = message.pop("content" if "content" in message else "value", None)

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls:
        message["tool_calls"] = _tool_calls(calls)
    reasoning = [text for name in _REASONING_FIELDS if (text := message.pop(name, None))]
    if reasoning:
        message["reasoning_content"] = _content(reasoning[0])
    message["content"] = "" if content is None and calls else _content(content)
    if not _may_be_learned(message):
        message["weight"] = 0
    return message


def _content(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        if any(part.get(flag) == 0 for part in content for flag in _LEARNING_FLAGS):
            raise UserError("A part of a message is marked as not to be learned. Mark whole turns, or use 'segments'.")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"A message's content is {shown(content)}. It must be text.")
    return normalized(content)


def _may_be_learned(message: Message) -> bool:
    for name in _PARTIAL_LEARNING:
        if message.get(name):
            raise UserError(f"A message has {name!r}, but turns are learned whole. Mark the turn, or use 'segments'.")
    flags = {name: message[name] for name in _LEARNING_FLAGS if name in message}
    for name, value in flags.items():
        if value not in (0, 1):
            raise UserError(f"A message has the {name} {shown(value)}. It must be 1 or true, or 0 or false to skip it.")
        if value and name != "weight" and message["role"] != "assistant":
            raise UserError(f"A {message['role']}'s turn has {name!r} set, but only the assistant's can be learned.")
    return all(flags.values())


def _tool_calls(given: Any) -> list[dict[str, Any]]:
    """Each as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`."""
    is_one = isinstance(given, dict) or (isinstance(given, str) and given.lstrip().startswith("{"))
    calls = []
    for entry in [given] if is_one else parsed(given, "tool_calls", list):
        call = parsed(entry, "A tool call", dict)
        if call.get("function") is None:
            call = {"function": call} | ({"id": call["id"]} if call.get("id") else {})
        function = parsed(call["function"], "A tool call's function", dict)
        if not isinstance(function.get("name"), str) or ("parameters" in function and "arguments" not in function):
            raise UserError(f'{shown(entry)} is not a tool call, such as {{"name": "...", "arguments": {{}}}}.')
        arguments = parsed(function.get("arguments") or {}, "A tool call's 'arguments'", dict)
        calls.append({"type": "function"} | call | {"function": function | {"arguments": arguments}})
    return calls
