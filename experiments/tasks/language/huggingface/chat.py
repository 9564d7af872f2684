"""Turns conversations into tokens with a model's chat template, and finds the assistant's among them."""

import bisect
import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from transformers.utils.chat_template_utils import mark_control_tokens

from ....errors import UserError
from ..data.examples import Example, mark_targets
from ..data.messages import Conversation, Message, is_learned
from ..data.resuming import Encode, ResumingEncoder, shared_length
from ..data.values import map_strings, shown
from ..tokenizer import code_points
from .template import Template
from .tokenizer import PretrainedTokenizer

_OPEN_THOUGHT, _CLOSE_THOUGHT = "<think>", "</think>"
_THOUGHT_TAG = re.compile(f"{_OPEN_THOUGHT}|{_CLOSE_THOUGHT}")
_BLANK = "\0"  # It stands in for a reply, to show where the template puts one.
_QUESTION = {"role": "user", "content": "?"}
_BLANK_REPLY = {"role": "assistant", "content": _BLANK}
# A reply is rendered after the conversation's opening and at least this many turns, so time is linear in the turns.
_WINDOWS = (16, 256)


class _Edit(NamedTuple):
    """How the text through a reply follows from the text through the previous one."""

    dropped: int  # Characters at the end, if the template rewrites earlier turns.
    added: str
    reply_length: int

    def applied_to(self, text: str) -> str:
        return text[: len(text) - self.dropped] + self.added


class ChatTemplate:
    """Nothing is rendered until it is asked for, so a model without a template can have one of these."""

    def __init__(self, tokenizer: PretrainedTokenizer) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer)

    def prompt(self, text: str) -> np.ndarray:
        """A user's turn, and the opening of the reply."""
        (messages, variables), encode = self._protected(Conversation([{"role": "user", "content": text}], {}))
        return encode(self._template.render(messages, variables, ask=True))

    def examples(self, conversation: Conversation) -> Iterator[Example]:
        """The conversation, with the assistant's replies as its targets.

        Each reply is learned after the very text that would prompt it. That takes more than one example if the
        template rewrites a turn once another follows it, as Qwen3's does.
        """
        learned = [index for index, message in enumerate(conversation.messages) if is_learned(message)]
        conversation = self._template.adapted(conversation._replace(messages=conversation.messages[: learned[-1] + 1]))
        self._template.check_shows_all(conversation)
        (messages, variables), encode = self._protected(conversation)
        text, replies = "", list[tuple[int, int]]()
        for edit in self._checked_edits(messages, variables):
            if edit.dropped:
                yield self._example(text, replies, encode)
                replies = []
            text = edit.applied_to(text)
            replies.append((len(text) - edit.reply_length, len(text)))
        yield self._example(text, replies, encode)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The tokenizer's, and the token with which the template ends a reply, whether or not any file names it."""
        ending: list[int] = []
        with contextlib.suppress(UserError):  # Then the model has no conversations.
            after = self._template.render([_QUESTION, _BLANK_REPLY], {}).partition(_BLANK)[2].lstrip()
            ending = [token for token, added in self._tokenizer.added_tokens.items() if after.startswith(added.content)]
        return list(dict.fromkeys([*self._tokenizer.stop_ids, *ending]))

    def structural_ids(self) -> list[int]:
        """The stop tokens, and the added tokens that the template writes."""
        written: list[int] = []
        with contextlib.suppress(UserError):
            source = self._template.source
            written = [token for token, added in self._tokenizer.added_tokens.items() if added.content in source]
        return list(dict.fromkeys([*self.stop_ids, *written]))

    def _checked_edits(self, messages: list[Message], variables: dict[str, Any]) -> list[_Edit]:
        """Edits that were found in a window of turns count only if they add up to the whole conversation's text."""
        for window in _WINDOWS:
            edits = list(self._edits(messages, variables, window))
            if len(messages) <= 2 * window:  # No turn was left out.
                return edits
            text = functools.reduce(lambda text, edit: edit.applied_to(text), edits, "")
            whole, start = self._through_reply(messages[:-1], messages[-1], variables)
            if text == whole and edits[-1].reply_length == len(whole) - start:
                return edits
        raise UserError(
            f"It has {len(messages):,} turns, and the chat template's text for one depends on turns over {window} "
            f"before it. Split it into conversations of up to {2 * window} turns."
        )

    def _edits(self, messages: list[Message], variables: dict[str, Any], window: int) -> Iterator[_Edit]:
        """One for each reply to learn. The window moves on from one assistant's turn to another, so roles alternate."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        opening, first, previous, old = messages[: turns[0]], turns[0], turns[0], ""
        for index in (index for index in turns if is_learned(messages[index])):
            if previous - first > 2 * window:
                first = turns[bisect.bisect_right(turns, previous - window) - 1]
                old, _ = self._through_reply(opening + messages[first:previous], messages[previous], variables)
            new, start = self._through_reply(opening + messages[first:index], messages[index], variables)
            kept = shared_length(code_points(old), code_points(new))
            yield _Edit(len(old) - kept, new[kept:], len(new) - start)
            previous, old = index, new

    def _through_reply(self, before: list[Message], reply: Message, variables: dict[str, Any]) -> tuple[str, int]:
        """The text as far as the reply's stop token, and where the reply starts in it."""
        render = functools.partial(self._template.render, variables=variables)
        text = render([*before, reply])
        prompt = render(before, ask=True) if before else None
        if prompt is not None and text.startswith(prompt):
            start = len(prompt)
        else:  # The template prompts with something else than it stores, so see what another reply would change.
            start = shared_length(code_points(text), code_points(render([*before, _BLANK_REPLY])))
        if _CLOSE_THOUGHT in reply["content"] and _missing_part(reply, text[start:]):
            text, start = _with_reasoning(reply["content"], render([*before, reply | _BLANK_REPLY]), prompt or "")
        if missing := _missing_part(reply, text[start:]):
            raise UserError(
                f"The chat template leaves out {shown(missing)} from an assistant's turn. Put it into the turn's "
                "content, or use a model whose template shows it."
            )
        return text[: self._end_of_reply(text, start)], start

    def _end_of_reply(self, text: str, start: int) -> int:
        ends = []
        for stop in self._tokenizer.stop_texts:
            quoted = self._marked(stop)
            unquoted = text[start:].replace(quoted, " " * len(quoted)) if quoted != stop else text[start:]
            if stop in unquoted:
                ends.append(start + unquoted.rindex(stop) + len(stop))
        return max(ends, default=len(text))

    def _example(self, text: str, replies: list[tuple[int, int]], encode: Encode) -> Example:
        tokens = encode(text)
        if not len(tokens) or tokens[-1] not in self._tokenizer.stop_ids:
            tokens = np.append(tokens, np.int32(self._tokenizer.end_id))
        return Example(tokens, mark_targets(tokens, text, replies, encode))

    def _protected(self, conversation: Conversation) -> tuple[Conversation, Encode]:
        """Marks any control token that the conversation quotes, and gives the encoder that keeps those as text."""
        marked = Conversation(*map_strings(self._marked, list(conversation)))
        return marked, ResumingEncoder(self._tokenizer.encode if marked == conversation else self._encode_marked)

    def _marked(self, text: str) -> str:
        return mark_control_tokens(text, self._control_tokens) if self._control_tokens.search(text) else text

    def _encode_marked(self, text: str) -> np.ndarray:
        options = {"add_special_tokens": False, "sanitize_control_tokens": True, "verbose": False}
        try:
            return np.array(self._tokenizer.transformers(text, **options)["input_ids"], np.int32)
        except ValueError as error:
            raise UserError(f"A turn quotes a control token that can't be kept as text. {error}.") from error

    @functools.cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """The special tokens, and any other added token that marks a turn. A reply's own tags are not among them."""
        added = self._tokenizer.added_tokens.values()
        tokens = [each.content for each in added if each.special or each.content in self._plain_conversation]
        return re.compile(_any_of(token for token in tokens if token.strip() and not _THOUGHT_TAG.fullmatch(token)))

    @functools.cached_property
    def _plain_conversation(self) -> str:
        try:
            return self._template.render([_QUESTION, _BLANK_REPLY, _QUESTION], {})
        except UserError:  # A real conversation may suit it better, or will be refused with its place.
            return self._template.source


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _missing_part(reply: Message, rendered: str) -> str | None:
    """The first part of the reply that its rendering lacks. Templates may trim it, or move its tags."""
    remaining = _squeezed(rendered)
    for part in [reply.get("reasoning_content", ""), *_THOUGHT_TAG.split(reply["content"])]:
        spellings = map(_squeezed, [part, json.dumps(part, ensure_ascii=False)[1:-1]])
        found = next((spelling for spelling in spellings if spelling in remaining), None)
        if found is None:
            return part
        remaining = remaining[remaining.index(found) + len(found) :]
    return None


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _with_reasoning(content: str, blank: str, prompt: str) -> tuple[str, int]:
    """A reply as the model would write it, for a template that strips reasoning even from the last turn.

    `blank` is the rendering with a blank in the reply's place. Returns the text, and where the reply starts.
    """
    head, _, tail = blank.partition(_BLANK)
    if prompt.startswith(head) and prompt.rstrip().endswith(_OPEN_THOUGHT):
        head, content = prompt, content.lstrip().removeprefix(_OPEN_THOUGHT).lstrip("\n")
    return head + content + tail, len(head)
