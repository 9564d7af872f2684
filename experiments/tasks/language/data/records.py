"""What a record means: a document, a completion or a conversation, in the forms that TRL and Axolotl document."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ....errors import UserError
from .marks import FLAGS, check_is_only_text, check_is_wanted, take_flags
from .messages import Conversation, Message, check_says_something, conversation, is_parts, other_fields, text_of
from .text import normalized
from .values import Fields, check_depth, parsed, shown

_CONVERSATIONS = ("messages", "conversations", "conversation")
# A request and its reply. `input` comes last: beside any of the others, it is their context.
_REQUESTS = ("instruction", "prompt", "question", "input")
_REPLIES = ("output", "completion", "response", "answer")
_CONTEXTS = ("input", "context")
_SYSTEM_PROMPTS = ("system", "system_prompt")
# What a request or a reply would be incomplete without, though no form says where it goes.
_OTHER_PARTS = ("choices", "options", "passage", "article", "solution", "rationale", "reasoning", "explanation")
_TURNS_AS_JSON = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


class Segment(NamedTuple):
    text: str
    is_learned: bool


# Segments are joined as they are, without a chat template. A document is one segment.
Record = list[Segment] | Conversation


class Reader:
    """Interprets records, and notes which of their fields it had no use for."""

    def __init__(self, text_field: str, prompt_field: str) -> None:
        self._text_field, self._prompt_field = text_field, prompt_field
        self.unused_fields: dict[str, None] = {}  # an ordered set
        self.other_turn_fields: dict[str, None] = {}

    def read(self, fields: Fields) -> Record | None:
        """None for a blank document."""
        check_depth(fields)
        remaining = _Remaining(fields)
        record = self._record(remaining)
        unused = {name: fields[name] for name in remaining.names}
        is_document = not isinstance(record, Conversation) and len(record or ()) <= 1
        if not is_document:
            check_is_only_text(unused, "The record")
        check_is_wanted(unused, is_document=is_document, names_its_field=bool(self._text_field))
        if isinstance(record, Conversation):
            self.other_turn_fields |= dict.fromkeys(other_fields(record))
        self.unused_fields |= dict.fromkeys(unused)
        return record

    def _record(self, fields: "_Remaining") -> Record | None:
        request, reply = fields.first(_REQUESTS), fields.first(_REPLIES)
        if self._prompt_field:
            return _pair(fields, fields.required(self._prompt_field), fields.required(self._text_field))
        if self._text_field:
            name = fields.required(self._text_field)
            if request and name in (*_REPLIES, "chosen") and not _has_a_request(fields.peek(name)):
                return _pair(fields, request, name)  # A reply means nothing without its request.
            return _single(fields, name)
        if turns := fields.first(_CONVERSATIONS):
            record = _conversation(fields, _turns(fields.take(turns), turns))
            if reply and fields.peek(reply) and record.messages[-1]["role"] != "assistant":
                raise UserError(f"Its last turn is answered in {reply!r}, which would be lost. Add that to {turns!r}.")
            return record
        if fields.first(["text"]):
            _check_text_holds(fields, [name for name in (request, reply) if name])
            return _single(fields, "text")
        if request and reply:
            _check_is_only_a_pair(fields, request, reply)
            return _pair(fields, request, reply)
        if fields.first(["segments"]):
            return _segments(fields.take("segments"))
        raise _unknown_form(fields.names, request or reply)


def is_header(names: Collection[str]) -> bool:
    """Whether these are the fields of a known form of record."""
    is_pair = any(name in names for name in _REQUESTS) and any(name in names for name in _REPLIES)
    return is_pair or any(name in names for name in (*_CONVERSATIONS, "text"))


class _Remaining:
    """The fields of a record that have not been used yet. Tables fill absent fields with null, so those don't count."""

    def __init__(self, fields: Fields) -> None:
        self._fields = {name: value for name, value in fields.items() if value is not None}

    @property
    def names(self) -> list[str]:
        return list(self._fields)

    def first(self, names: Collection[str]) -> str | None:
        return next((name for name in names if name in self._fields), None)

    def required(self, name: str) -> str:
        found = self.first([name, name.lower()])  # A CSV file's names are in lower case.
        if not found:
            raise UserError(f"There is no {name!r} here. This record has: {', '.join(self.names) or 'nothing'}.")
        return found

    def peek(self, name: str) -> Any:
        return self._fields.get(name)

    def take(self, name: str) -> Any:
        return self._fields.pop(name, None)


def _unknown_form(names: list[str], half_a_pair: str | None) -> UserError:
    present = f"This record has: {', '.join(names) or 'nothing'}."
    if half_a_pair:
        return UserError(
            f"{half_a_pair!r} is one half of a request and its reply, and the other is missing or empty. {present} "
            "If they have other names, set --config.prompt_field and --config.text_field to them."
        )
    return UserError(
        f"There is no 'messages', 'conversations', 'text', or request and reply here. {present} For documents, set "
        "--config.text_field to their field. For questions and answers, set it to the answer's, and "
        "--config.prompt_field to the question's."
    )


def _single(fields: _Remaining, name: str) -> Record | None:
    value = fields.take(name)
    if _is_turns(value):
        return _conversation(fields, _turns(value, name))
    if not isinstance(value, str | list):
        raise UserError(f"{name!r} is {shown(value)}. It must be a string, or a list of messages.")
    text = _text(value, name)
    return [Segment(normalized(text), True)] if text.strip() else None


def _check_text_holds(fields: _Remaining, names: list[str]) -> None:
    """Many data sets have a `text` that is their other fields, already laid out. Any other `text` is ambiguous."""
    if not all(str(fields.peek(name)).strip() in str(fields.peek("text")) for name in names):
        raise UserError(
            f"This record has a 'text', and also {' and '.join(map(repr, names))}, which the text lacks. If it is a "
            "context, rename it to 'context'. If it is the request or the reply, name those two with prompt_field and "
            "text_field. To learn it alone, pass --config.text_field=text."
        )


def _check_is_only_a_pair(fields: _Remaining, request: str, reply: str) -> None:
    for name in (*_REQUESTS, *_REPLIES, *_OTHER_PARTS):
        if fields.peek(name) and name not in (request, reply, *_CONTEXTS):
            raise UserError(
                f"Beside {request!r} and {reply!r}, this record has {name!r}, which would be lost. Join it to one of "
                f"them. To leave it out, pass --config.prompt_field={request} --config.text_field={reply}."
            )


def _pair(fields: _Remaining, request_name: str, reply_name: str) -> Record:
    request, reply = fields.take(request_name), fields.take(reply_name)
    replies = _turns(reply, reply_name) if _is_turns(reply) else [_turn("assistant", _reply_text(reply, reply_name))]
    if _is_turns(request):
        return _conversation(fields, [*_not_learned(_turns(request, request_name)), *replies])
    parts = [_text(request, request_name), *(_text(fields.take(name), name) for name in _CONTEXTS)]
    question = "\n\n".join(part for part in parts if part.strip())
    needs_a_template = _is_turns(reply) or fields.first([*_SYSTEM_PROMPTS, "history", "tools"])
    if (request_name, reply_name) == ("prompt", "completion") and not needs_a_template:
        return [Segment(normalized(question), False), Segment(normalized(replies[0]["content"]), True)]
    if not question:
        raise UserError(f"{request_name!r} is empty, so the reply answers nothing. Fill it in, or remove the record.")
    return _conversation(fields, [*_history(fields.take("history")), _turn("user", question), *replies])


def _conversation(fields: _Remaining, turns: list[Any]) -> Conversation:
    systems = [_text(fields.take(name), name) for name in _SYSTEM_PROMPTS]
    variables = parsed(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
    for name, older_name in (("tools", "functions"), ("documents", "documents")):
        if entries := parsed(fields.take(name) or fields.take(older_name) or [], name, list):
            variables[name] = [parsed(each, f"An entry of {name}", dict) for each in entries]
    return conversation(turns, "\n\n".join(filter(str.strip, systems)), variables)


def _history(pairs: Any) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a request and its reply."""
    turns = []
    for pair in parsed(pairs or [], "history", list):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"history has {shown(pair)}. Each entry must be a list of a request and its reply.")
        turns += [_turn("user", pair[0]), _turn("assistant", pair[1])]
    return turns


def _segments(given: Any) -> list[Segment]:
    segments = []
    for each in parsed(given, "segments", list):
        if not (isinstance(each, dict) and isinstance(each.get("text"), str) and each.get("label") in (True, False)):
            raise UserError(f'{shown(each)} is not a segment, such as {{"label": true, "text": "..."}}.')
        flags = take_flags({name: x for name, x in each.items() if name != "label" and x is not None})
        segments.append(Segment(normalized(each["text"]), bool(each["label"]) and all(flags.values())))
    if not any(segment.is_learned and segment.text.strip() for segment in segments):
        raise UserError("No segment with text has the label true, so there is nothing to learn. Remove the record.")
    return segments


def _is_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_TURNS_AS_JSON.match(value))
    return isinstance(value, list) and not (value and is_parts(value) and not {"role", "from"} & value[0].keys())


def _has_a_request(value: Any) -> bool:
    return _is_turns(value) and len(_turns(value, "The reply")) > 1


def _turns(value: Any, name: str) -> list[Any]:
    return parsed(value, name, list)


def _not_learned(turns: list[Any]) -> list[Any]:
    return [turn | dict.fromkeys(FLAGS) | {"weight": 0} if isinstance(turn, dict) else turn for turn in turns]


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _text(value: Any, name: str) -> str:
    return "" if value is None else text_of(value, repr(name))


def _reply_text(value: Any, name: str) -> str:
    text = _text(value, name)
    check_says_something(text, repr(name))
    return text
