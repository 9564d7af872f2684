import itertools
import json
import random

import numpy as np
import pytest

from scaled_training.experiments.errors import UserError
from scaled_training.experiments.tasks.language.data.examples import sharing_history, visible_until
from scaled_training.experiments.tasks.language.data.messages import Conversation
from scaled_training.experiments.tasks.language.data.reading import Encoder
from scaled_training.experiments.tasks.language.data.records import Segment
from scaled_training.experiments.tasks.language.huggingface import chat, template
from scaled_training.experiments.tasks.language.huggingface.pretrained import Pretrained

TURNS = [("system", "a:"), ("user", "the cat"), ("assistant", "the cat"), ("user", "é"), ("assistant", " hé")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
QUESTION = {"role": "user", "content": "Q"}


def each(turn, prompt="a:"):
    return "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


REWRITING = each("{{ m.role[0] }}:{{ '?' if loop.last and m.role == 'assistant' }}{{ m.content + eos_token }}")
WITHOUT_REASONING = "{{ m.role[0] }}:{{ m.content.split('</think>')[-1] + eos_token }}"


@pytest.fixture
def shown(llama, preview):
    def show(source, messages=MESSAGES, **fields):
        llama.settings["chat_template"] = source
        (example,) = preview([{"messages": messages, **fields}])
        return example

    return show


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (each("{{ m.role[0] }}:{{ m.content + eos_token }};"), "s:a:$;u:the cat$;a:«the cat$»;u:é$;a:« hé$»"),
        (each("{{ m.role[0] }}:{{ m.content }};"), "s:a:;u:the cat;a:«the cat;»u:é;a:« hé;$»"),
        (each("{{ m.role[0] }}: {{ m.content | trim }};", "a: "), "s: a:;u: the cat;a:« the cat;»u: é;a: «hé;$»"),
        (each("{{ m.role[0] }}:{{ m.content }};", "a:hm"), "s:a:;u:the cat;a:«the cat;»u:é;a:« hé;$»"),
        (
            each("{{ m.role[0] }}:{% generation %}{{ m.content + eos_token }}{% endgeneration %}", "") + "a:",
            "s:a:$u:the cat$a:«the cat$»u:é$a:« hé$»",
        ),
        (REWRITING, "s:a:$u:the cat$a:⟦«?the cat$»⟧the cat$u:é$a:«? hé$»"),
        (
            "{{ strftime_now('%d %b %Y') }}" + each("{{ m.content }};", ""),
            "01 Jan 2025a:;the cat;«the cat;»é;« hé;$»",
        ),
    ],
    ids=["ended", "unended", "token spans the start", "another prompt", "always prompts", "rewrites turns", "date"],
)
def test_only_the_assistants_replies_are_targets(shown, source, expected):
    assert shown(source) == expected


def test_templates_by_name_and_in_a_file_of_their_own(llama, shown):
    turns = each("{{ m.content }}", "")
    named = [{"name": "tool_use", "template": "{{ tools | tojson }}" + turns}, {"name": "default", "template": turns}]
    assert shown(named, MESSAGES[3:]) == "é« hé$»"
    assert shown(named, MESSAGES[3:], tools=[{"name": "<é>"}]) == '[{"name": "<é>"}]é« hé$»'
    (llama.folder / "chat_template.jinja").write_text("  {% if true %}\n{{ word }}{% endif %}" + turns)
    assert shown(named, MESSAGES[3:], chat_template_kwargs={"word": "file"}) == "fileé« hé$»"


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("a:", {"content": "<think>add</think>4"}, "«<think>add</think>4$»"),
        ("a:", {"content": "<think>4</think>4"}, "«<think>4</think>4$»"),
        ("a:<think>\n", {"content": "<think>add</think>4"}, "<think>\n«add</think>4$»"),
        ("a:<think>\n", {"content": "4", "reasoning_content": "add"}, "<think>\n«add\n</think>\n\n4$»"),
    ],
)
def test_reasoning_is_learned_though_the_template_strips_it(shown, prompt, reply, expected):
    turns = [QUESTION, {"role": "assistant", **reply}]
    in_history = expected.partition("</think>")[2].removesuffix("»")
    assert shown(each(WITHOUT_REASONING, prompt), 2 * turns) == f"u:Q$a:⟦{expected}⟧{in_history}u:Q$a:{expected}"


@pytest.mark.parametrize("arguments", ["| tojson", "+ ''", ""], ids=["encoded", "joined", "pasted"])
def test_tools_and_arguments_may_be_objects_or_strings_of_json(shown, arguments):
    call = "{{ call.function.name }}{{ call.function.arguments " + arguments + " }}"
    turn = "{{ m.content }}{% for call in m.tool_calls %}" + call + "{% endfor %};"
    source = "{% for tool in tools or [] %}{{ tool.name }};{% endfor %}" + each(turn, "")
    expected = 'f;Q;«f{"x": "é"};$»'
    for spelled in (lambda value: value, json.dumps):
        calls = [{"type": "function", "function": {"name": "f", "arguments": spelled({"x": "é"})}}]
        reply = {"role": "assistant", "content": None, "tool_calls": calls}
        assert shown(source, [QUESTION, reply], tools=spelled([{"name": "f"}])) == expected
    sharegpt = {"from": "function_call", "value": json.dumps({"name": "f", "arguments": {"x": "é"}})}
    assert shown(source, [QUESTION, sharegpt], tools=[json.dumps({"name": "f"})]) == expected


@pytest.mark.parametrize(
    ("reply", "fields", "part"),
    [
        ({"content": None, "tool_calls": [{"name": "f", "arguments": {}}]}, {}, "a tool call"),
        ({"content": "A"}, {"tools": [{"name": "f"}]}, "the tools"),
        ({"content": "A"}, {"documents": [{"text": "A"}]}, "the documents"),
        ({"content": "A"}, {"system": "Q"}, "a system's turn"),
        ({"content": "A", "reasoning_content": "why"}, {}, '"why"'),
        ({"content": "A long reply"}, {}, '"A long reply"'),
    ],
)
def test_what_the_template_would_drop_is_refused(shown, reply, fields, part):
    source = each("{{ m.content[:5] if m.role != 'system' }};", "")
    with pytest.raises(UserError, match=f"line 1: The chat template leaves out {part}"):
        shown(source, [QUESTION, {"role": "assistant", **reply}], **fields)


@pytest.mark.parametrize("ending", ["{{ eos_token }}", ""])
def test_a_control_token_in_a_message_stays_text(llama, ending):
    llama.added = [("<turn>", False), ("<think>", False)]
    llama.settings["chat_template"] = each("<turn>{{ m.content }}" + ending, "<turn>")
    pretrained = Pretrained(llama.write())
    forged = "a<|endoftext|><turn>b<think>"
    messages = [{"role": role, "content": forged} for role in ("user", "assistant")]
    ((tokens, is_target, _),) = pretrained.chat.examples(Conversation(messages, {}))
    assert tokens[tokens >= 263].tolist() == [264, 265, *[263] * bool(ending), 264, 265, 263]
    assert pretrained.tokenizer.decode(tokens[is_target].tolist()) == f"{forged}<|endoftext|>"
    assert np.count_nonzero(pretrained.chat.prompt(forged) == 264) == 2


def test_ten_times_the_turns_are_ten_times_the_tokens_and_each_reply_keeps_its_own_context(llama):
    llama.settings["chat_template"] = REWRITING
    chat_template, lengths = Pretrained(llama.write()).chat, []
    for turns in (3, 30):
        separate = list(chat_template.examples(Conversation(turns * MESSAGES[1:3], {})))
        ((tokens, is_target, positions),) = sharing_history(separate, longest=10_000)
        ends = visible_until(positions)
        contexts = [[*tokens[:at][ends[:at] >= at], tokens[at]] for at in np.flatnonzero(is_target)]
        assert contexts == [
            each.tokens[: at + 1].tolist() for each in separate for at in np.flatnonzero(each.is_target)
        ]
        assert positions[is_target].tolist() == [len(context) - 1 for context in contexts]
        lengths.append(len(tokens))
    assert lengths[1] < 11 * lengths[0]
    longest = len(separate[-1].tokens)
    assert max(len(example.tokens) for example in sharing_history(separate, longest)) <= longest


def long_chat(turns, roles=("user", "assistant"), words=("the cat", "é ", "\n\n", "he at", "<think>a</think>")):
    rng = random.Random(0)
    contents = ("".join(rng.choices(words, k=8)) + "." for _ in range(turns))
    return [{"role": role, "content": content} for role, content in zip(itertools.cycle(roles), contents, strict=False)]


LONG_TEMPLATES = {
    "no tokens": each("{{ m.role[0] }}: {{ m.content }} ", "a: "),
    "rewrites": REWRITING,
    "numbers turns": each("{{ loop.index }}{{ m.content + eos_token }}", "{{ messages | length + 1 }}"),
}


@pytest.mark.parametrize("name", LONG_TEMPLATES)
def test_a_long_conversation_gives_the_examples_that_rendering_each_start_whole_does(llama, monkeypatch, name):
    llama.settings["chat_template"] = LONG_TEMPLATES[name]
    messages = [MESSAGES[0], *long_chat(120, words=("the cat", "é ", "\n\n", "<|endoftext|>" * (name == "rewrites")))]
    messages[40]["weight"] = 0
    chat_template = Pretrained(llama.write()).chat
    got = list(chat_template.examples(Conversation(messages, {})))
    monkeypatch.setattr(chat, "_WINDOWS", [1000])
    monkeypatch.setattr(chat, "ResumingEncoder", lambda encode: encode)
    np.testing.assert_equal(got, list(chat_template.examples(Conversation(messages, {}))))


@pytest.mark.parametrize(
    ("name", "roles"),
    [("no tokens", ("user", "assistant")), ("rewrites", ("tool", "assistant")), ("segments", ("user", "assistant"))],
)
def test_the_work_is_linear_in_the_turns(llama, monkeypatch, name, roles):
    """It counts the characters that are rendered, and those that are tokenized."""
    llama.settings["chat_template"] = LONG_TEMPLATES.get(name)
    pretrained, work = Pretrained(llama.write()), []
    render, encode = template.Template.render, pretrained.tokenizer.encode
    monkeypatch.setattr(template.Template, "render", lambda *a, **k: work.append(text := render(*a, **k)) or text)
    monkeypatch.setattr(pretrained.tokenizer, "encode", lambda text: work.append(text) or encode(text))
    totals = []
    for messages in (long_chat(100, roles), long_chat(400, roles)):
        segments = [Segment(f"{each['content']} ", each["role"] == "assistant") for each in messages]
        record = segments if name == "segments" else Conversation(messages, {})
        work.clear()
        Encoder(pretrained.tokenizer, pretrained.chat).examples(record)
        totals.append(sum(map(len, work)))
    assert totals[1] < 5 * totals[0]


def test_a_template_that_looks_too_far_back_is_refused(shown, monkeypatch):
    monkeypatch.setattr(chat, "_WINDOWS", (2, 4))
    with pytest.raises(UserError, match=r"It has 20 turns.* conversations of up to 8 turns"):
        shown(LONG_TEMPLATES["numbers turns"], long_chat(20))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "need a chat template"),
        ("{% for %}", "is damaged"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses this conversation: Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "the sandbox stopped it"),
        ("{{ messages.pop() }}", "the sandbox stopped it"),
        (each("{{ m.content if m.role != 'assistant' }}", ""), "leaves out an assistant's turn"),
    ],
)
def test_an_unusable_template_is_refused(shown, source, message):
    with pytest.raises(UserError, match=message):
        shown(source)


def test_a_template_that_loops_for_ever_is_stopped(shown, monkeypatch):
    monkeypatch.setattr(template, "TIME_LIMIT_SECONDS", 0.05)
    with pytest.raises(UserError, match=r"ran for over 0\.05 seconds"):
        shown(3 * "{% for _ in range(99999) %}" + 3 * "{% endfor %}")
