"""Turns conversations into tokens with a model's chat template, and finds the assistant's among them."""

import datetime
import functools
import json
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import numpy as np

from ....errors import UserError
from ..json_lines import Conversation, Message, is_learned
from ..packing import Example
from .bpe import PretrainedTokenizer
from .folder import TEMPLATE_FILE

# Some templates print the date. A run's tokens must be the same on the day that it resumes.
_TODAY = datetime.datetime(2025, 1, 1)


class ChatTemplate:
    """The template is a stranger's code, so it runs in Jinja's sandbox."""

    def __init__(self, folder: Path, tokenizer: PretrainedTokenizer) -> None:
        self._tokenizer = tokenizer
        self._stops = [tokenizer.decode([stop]) for stop in tokenizer.stop_ids]
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML.
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
        try:
            sources = _sources(folder, tokenizer.settings)
            self._templates = {name: environment.from_string(source) for name, source in sources.items()}
        except (jinja2.TemplateSyntaxError, OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"The chat template in {folder} is damaged: {error}. Download it again.") from error
        if "default" not in self._templates:
            raise UserError(
                f"Conversations need a chat template, and {folder} has none. Use an instruction-tuned model, or "
                f"a copy of this folder with a template in {TEMPLATE_FILE}."
            )

    def prompt(self, text: str) -> np.ndarray:
        """A user's turn, and the opening of the reply."""
        return self._tokenizer.encode(self._render([{"role": "user", "content": text}], None, ask=True))

    def examples(self, conversation: Conversation) -> list[Example]:
        """The conversation, with the assistant's replies as its targets.

        Each reply is learned after the very text that would prompt it. That takes more than one example if the
        template rewrites a turn once another follows it, as Qwen3's does.
        """
        messages, tools = conversation
        examples, text, replies = [], "", list[tuple[int, int]]()
        for index in (index for index, message in enumerate(messages) if is_learned(message)):
            longer, start = self._through_reply(messages[:index], messages[index], tools)
            if not longer.startswith(text):
                examples.append(self._example(text, replies))
                replies = []
            text = longer
            replies.append((start, len(text)))
        return [*examples, self._example(text, replies)]

    def _through_reply(self, before: list[Message], reply: Message, tools: Any) -> tuple[str, int]:
        """The text as far as the reply's stop token, and where the reply starts in it."""
        text = self._render([*before, reply], tools)
        prompt = self._render(before, tools, ask=True) if before else None
        if prompt is not None and text.startswith(prompt):
            start = len(prompt)
        else:  # The template prompts with something else than it stores, so see what another reply would change.
            start = _shared_length(text, self._render([*before, {"role": "assistant", "content": "\0"}], tools))
        if start == len(text):
            raise UserError("The chat template leaves out an assistant's turn. Use a model whose template shows it.")
        ends = [at + len(stop) for stop in self._stops if (at := text.rfind(stop, start)) >= 0]
        return text[: max(ends, default=len(text))], start

    def _example(self, text: str, replies: list[tuple[int, int]]) -> Example:
        tokens = self._tokenizer.encode(text)
        if tokens[-1] not in self._tokenizer.stop_ids:
            tokens = np.append(tokens, np.int32(self._tokenizer.end_id))

        def tokens_before(place: int) -> int:
            """A token that spans the place counts as after it."""
            is_end = place == len(text)
            return len(tokens) if is_end else _shared_length(self._tokenizer.encode(text[:place]), tokens)

        is_target = np.zeros(len(tokens), bool)
        for start, end in replies:
            is_target[tokens_before(start) : tokens_before(end)] = True
        return Example(tokens, is_target)

    def _render(self, messages: list[Message], tools: Any, ask: bool = False) -> str:
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        variables = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": ask}
        try:
            return template.render(self._tokenizer.special_tokens | variables)
        except jinja2.sandbox.SecurityError as error:
            raise UserError(f"The chat template is unsafe, and the sandbox stopped it: {error}") from error
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise UserError(f"The chat template refuses this conversation: {error}") from error


class _GenerationTag(jinja2.ext.Extension):
    """Some templates wrap replies in `{% generation %}`, which prints nothing of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> list[jinja2.nodes.Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sources(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Templates by name, from their own file or else from the tokenizer's settings."""
    if (folder / TEMPLATE_FILE).exists():
        return {"default": (folder / TEMPLATE_FILE).read_text(encoding="utf-8-sig")}
    given = settings.get("chat_template") or []
    return {"default": given} if isinstance(given, str) else {each["name"]: each["template"] for each in given}


def _shared_length(first: str | np.ndarray, second: str | np.ndarray) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
