"""Brings a conversation's turns, in OpenAI's or ShareGPT's spelling, into the one form that chat templates read."""

import unicodedata
from typing import Any, NamedTuple

from ....errors import UserError, suggest
from .marks import check_is_only_text, take_flags
from .text import normalized
from .values import as_text, map_strings, parsed, shown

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
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_FIELDS = ("role", "content", "tool_calls", "reasoning_content", "weight")


class Conversation(NamedTuple):
    messages: list[Message]  # Each has a `role` and a `content`, and a `weight` of 0 if it is not to be learned.
    variables: dict[str, Any]  # What else the template is given, such as `tools`.


class UnusableTemplate(UserError):
    """The fault is the chat template's, so skipping the record would not help."""


def conversation(turns: list[Any], system_prompt: str, variables: dict[str, Any]) -> Conversation:
    messages = list(map(_message, turns))
    if not any(map(is_learned, messages)):
        raise UserError("The conversation has no assistant's turn to learn. Add one, or remove the record.")
    for message in filter(is_learned, messages):
        if "tool_calls" not in message:
            check_says_something(message["content"], "An assistant's turn")
    if system_prompt:
        opening = {"role": "system", "content": normalized(system_prompt)}
        if messages[0]["role"] == "system":  # Most templates show only one.
            prompts = dict.fromkeys([opening["content"], messages.pop(0)["content"]])
            opening["content"] = "\n\n".join(filter(None, prompts))
        messages.insert(0, opening)
    return Conversation(*map_strings(_composed, [messages, variables]))


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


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
    if calls := _tool_calls(calls or []):
        message["tool_calls"] = calls
    reasoning = [text for name in _REASONING_FIELDS if (text := message.pop(name, None))]
    if reasoning:
        message["reasoning_content"] = normalized(text_of(reasoning[0], "A message's reasoning"))
    message["content"] = "" if content is None and calls else normalized(text_of(content, "A message's content"))
    check_is_only_text(message, "A message")
    flags = take_flags(message)
    if message["role"] != "assistant" and (asking := [name for name in flags if flags[name] and name != "weight"]):
        raise UserError(f"{asking[0]!r} says to learn a {message['role']}'s turn, but only the assistant's can be.")
    return message if all(flags.values()) else message | {"weight": 0}


def is_parts(value: Any) -> bool:
    """Whether it is a content in OpenAI's longer form, such as `[{"type": "text", "text": "..."}]`."""
    return isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value)


def text_of(value: Any, name: str) -> str:
    if not is_parts(value):
        return as_text(value, name)
    for part in value:
        check_is_only_text(part, "A message")
        if not str(part.get("type") or "text").endswith("text"):
            raise UserError(f"A part of a message is of the type {shown(part['type'])}. Only text parts are joined.")
        if not all(take_flags({key: x for key, x in part.items() if x is not None}).values()):
            raise UserError("A part of a message is marked as not to be learned. Mark whole turns, or use 'segments'.")
    return "".join(as_text(part["text"], name) for part in value)


def check_says_something(reply: str, name: str) -> None:
    if not reply.rpartition("</think>")[2].strip():
        raise UserError(f"{name} is empty, which would teach the model to say nothing. Remove the record.")


def other_fields(conversation: Conversation) -> list[str]:
    """The fields of its turns that mean nothing here. The chat template gets them as they are."""
    return [name for message in conversation.messages for name in message if name not in _KNOWN_FIELDS]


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
