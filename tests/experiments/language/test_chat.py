import itertools

import pytest

from scaled_training.experiments.errors import UserError
from scaled_training.experiments.tasks.language.huggingface import Pretrained
from scaled_training.experiments.tasks.language.json_lines import Conversation

TURNS = [("system", "a:"), ("user", "the cat"), ("assistant", "the cat"), ("user", "é"), ("assistant", " hé")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def shown(llama, messages=MESSAGES, tools=None):
    """Each example's text, with its targets in brackets and the end token as a dollar sign."""
    pretrained = Pretrained(llama.write())

    def show(example):
        for is_target, run in itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1]):
            text = pretrained.tokenizer.decode([int(token) for token, _ in run]).replace("<|endoftext|>", "$")
            yield f"[{text}]" if is_target else text

    return ["".join(show(example)) for example in pretrained.chat.examples(Conversation(messages, tools))]


def each(turn, prompt="a:"):
    return "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each("{{ m.role[0] }}:{{ m.content + eos_token }};"), ["s:a:$;u:the cat$;a:[the cat$];u:é$;a:[ hé$]"]),
        (each("{{ m.role[0] }}:{{ m.content }};"), ["s:a:;u:the cat;a:[the cat;]u:é;a:[ hé;$]"]),
        (each("{{ m.role[0] }}: {{ m.content | trim }};", "a: "), ["s: a:;u: the cat;a:[ the cat;]u: é;a: [hé;$]"]),
        (each("{{ m.role[0] }}:{{ m.content }};", "a:hm"), ["s:a:;u:the cat;a:[the cat;]u:é;a:[ hé;$]"]),
        (
            each("{{ m.role[0] }}:{% generation %}{{ m.content + eos_token }}{% endgeneration %}", "") + "a:",
            ["s:a:$u:the cat$a:[the cat$]u:é$a:[ hé$]"],
        ),
        (
            each("{{ m.role[0] }}:{{ '?' if loop.last and m.role == 'assistant' }}{{ m.content + eos_token }}"),
            ["s:a:$u:the cat$a:[?the cat$]", "s:a:$u:the cat$a:the cat$u:é$a:[? hé$]"],
        ),
    ],
    ids=["ended", "unended", "token spans the start", "another prompt", "always prompts", "rewrites earlier turns"],
)
def test_only_the_assistants_replies_are_targets(llama, template, expected):
    llama.settings["chat_template"] = template
    assert shown(llama) == expected


def test_a_turn_of_weight_0_and_a_last_question_are_not_learned(llama):
    messages = [MESSAGES[1], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:], MESSAGES[1]]
    assert shown(llama, messages) == ["u:the cat$\na:the cat$\nu:é$\na:[ hé$]"]


def test_templates_by_name_and_in_a_file_of_their_own(llama):
    turns = each("{{ m.content }}", "")
    llama.settings["chat_template"] = [
        {"name": "tool_use", "template": "{{ tools | tojson }}" + turns},
        {"name": "default", "template": turns},
    ]
    assert shown(llama, MESSAGES[3:]) == ["é[ hé$]"]
    assert shown(llama, MESSAGES[3:], tools={"<é>": 1}) == ['{"<é>": 1}é[ hé$]']
    (llama.folder / "chat_template.jinja").write_text("  {% if true %}\nfile{% endif %}" + turns)
    assert shown(llama, MESSAGES[3:]) == ["fileé[ hé$]"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "need a chat template"),
        ("{% for %}", "is damaged"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses this conversation: Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "the sandbox stopped it"),
        ("{{ messages.pop() }}", "the sandbox stopped it"),
        (each("{{ m.content if m.role == 'user' }}", ""), "leaves out an assistant's turn"),
    ],
)
def test_an_unusable_template_is_refused(llama, template, message):
    llama.settings["chat_template"] = template
    with pytest.raises(UserError, match=message):
        shown(llama)
