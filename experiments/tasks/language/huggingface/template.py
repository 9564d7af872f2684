"""Runs a model's chat template through transformers, and finds out what it can show."""

import contextlib
import datetime
import functools
import json
import re
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jinja2
import jinja2.sandbox

from ....errors import UserError
from ..data.messages import Conversation, Message, UnusableTemplate
from .folder import TEMPLATE_FILE
from .tokenizer import PretrainedTokenizer

TIME_LIMIT_SECONDS = 3.0  # of CPU time, for one rendering. Real templates take milliseconds.

# Some templates print the date. A run's tokens must be the same on the day that it resumes.
# transformers passes no function to a template, so a macro takes the place of its `strftime_now`.
_DATE_CODES = {f"%{code}": datetime.datetime(2025, 1, 1).strftime(f"%{code}") for code in [*"aAbBdeFHIjmMpSTyY", "-d"]}
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f".replace({code!r}, {value!r})" for code, value in _DATE_CODES.items())
    + " }}{% endmacro %}\n"
)
_LABEL = re.compile("@[0-9]+@")
# What stands in for a role that the template has never heard of.
_NEAREST_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}


class Template:
    """The template is a stranger's code, so it runs in Jinja's sandbox and under a time limit."""

    def __init__(self, tokenizer: PretrainedTokenizer) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def source(self) -> str:
        """The text of the template, or of all of them if the model has several."""
        given = self._tokenizer.transformers.chat_template
        if not given or (isinstance(given, dict) and "default" not in given):
            raise UnusableTemplate(
                f"Conversations need a chat template, and {self._tokenizer.folder} has none. Use an instruction-tuned "
                f"model, or a copy of this folder with a template in {TEMPLATE_FILE}."
            )
        return "".join(given.values()) if isinstance(given, dict) else given

    def render(self, messages: list[Message], variables: dict[str, Any], *, ask: bool = False) -> str:
        """With `ask`, the text ends with the opening of the assistant's reply."""
        tokenizer = self._tokenizer.transformers
        preamble = _FIXED_DATE if "strftime_now" in self.source else ""
        source = preamble + tokenizer.get_chat_template(tools=variables.get("tools")).removeprefix("\ufeff")
        try:
            with _time_limit():
                text = tokenizer.apply_chat_template(
                    messages, chat_template=source, tokenize=False, add_generation_prompt=ask, **variables
                )
            return str(text)
        except _OutOfTime:
            raise UnusableTemplate(
                f"The chat template in {self._tokenizer.folder} ran for over {TIME_LIMIT_SECONDS:g} seconds. "
                "Mend its loops, or use another model's."
            ) from None
        except jinja2.TemplateSyntaxError as error:
            folder = self._tokenizer.folder
            raise UnusableTemplate(f"The chat template in {folder} is damaged: {error}. Download it again.") from error
        except jinja2.sandbox.SecurityError as error:
            raise UnusableTemplate(f"The chat template is unsafe, and the sandbox stopped it: {error}") from error
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise UserError(f"The chat template refuses this conversation: {error}") from error

    def adapted(self, conversation: Conversation) -> Conversation:
        """The same conversation, in the terms that this template knows."""
        return conversation._replace(messages=list(map(self._adapted, conversation.messages)))

    def check_shows_all(self, conversation: Conversation) -> None:
        """Renders the conversation with a label in place of each of its parts, and refuses it if one is missing."""
        labels: dict[str, str] = {}

        def label(part: str) -> str:
            text = f"@{len(labels)}@"
            labels[text] = part
            return text

        messages = [self._labelled(message, label) for message in conversation.messages]
        variables = dict(conversation.variables)
        if variables.get("tools"):
            variables["tools"] = [_renamed(tool, label("the tools")) for tool in variables["tools"]]
        if variables.get("documents"):
            variables["documents"] = [each | {"text": label("the documents")} for each in variables["documents"]]
        shown = set(_LABEL.findall(self.render(messages, variables)))
        for text, part in labels.items():
            if text not in shown:
                raise UserError(f"The chat template leaves out {part}. Use a model whose template shows that.")

    def _adapted(self, message: Message) -> Message:
        message, role = dict(message), message["role"]
        if role in _NEAREST_ROLES and not re.search(f"role[^%}}]*['\"]{role}['\"]", self.source):
            message["role"] = _NEAREST_ROLES[role]
        reads_reasoning = re.search(r"reasoning_content|\.thinking|['\"]thinking['\"]", self.source)
        if "reasoning_content" in message and not reads_reasoning and "</think>" in self.source:
            message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
        if "tool_calls" in message and self._needs_arguments_as_text:
            message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
        return message

    @functools.cached_property
    def _needs_arguments_as_text(self) -> bool:
        """Most templates encode a call's arguments themselves. Some paste them in, and need them as JSON already."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
        reply: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return repr({"key": "value"}) in self.render([{"role": "user", "content": "?"}, reply], {})
        except UserError as error:
            return isinstance(error.__cause__, TypeError)

    def _labelled(self, message: Message, label: Callable[[str], str]) -> Message:
        message = dict(message)
        if message["content"].strip():
            article = "an" if message["role"] in ("assistant", "ipython") else "a"
            message["content"] = label(f"{article} {message['role']}'s turn")
        if "tool_calls" in message:
            message["tool_calls"] = [_renamed(call, label("a tool call")) for call in message["tool_calls"]]
        return message


def _renamed(tool: dict[str, Any], name: str) -> dict[str, Any]:
    """A tool or a call of one, with another name."""
    if isinstance(tool.get("function"), dict):
        return tool | {"function": tool["function"] | {"name": name}}
    return tool | {"name": name}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


class _OutOfTime(BaseException):
    """Not an Exception, which Jinja would catch in places."""


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return

    def stop(number: int, frame: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, TIME_LIMIT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL if previous is None else previous)
