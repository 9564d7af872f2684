"""Each form of record, as `--preview` shows it."""

import json
import re

import pytest

from scaled_training.experiments import UserError


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


Q, A = turn("user", "Q"), turn("assistant", "A")
CHAT = "u:Q$\na:«A$»"
ALPACA = {"instruction": "Q", "input": "", "output": "A"}
DEEP = 600 * "[" + 600 * "]"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [Q, A], "text": "unused"}, CHAT),
        ({"messages": json.dumps([Q, A]), "tools": "[]"}, CHAT),
        ({"messages": [Q, turn("assistant", [{"type": "text", "text": "A"}], tool_calls=None)], "text": None}, CHAT),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, CHAT),
        (ALPACA, CHAT),
        (ALPACA | {"input": "I", "system": "S", "history": [["q", "a"]]}, "s:S$\nu:q$\na:«a$»\nu:Q\n\nI$\na:«A$»"),
        (ALPACA | {"text": "Ask Q. Say A."}, "A«sk Q. Say A.$»"),
        ({"instruction": "Q", "context": "C", "response": 4}, "u:Q\n\nC$\na:«4$»"),
        ({"prompt": "Q:", "completion": " A"}, "Q:« A$»"),
        ({"prompt": [Q, A, Q], "completion": [A]}, "u:Q$\na:A$\nu:Q$\na:«A$»"),
        ({"segments": [{"label": False, "text": "Q"}, {"label": True, "text": "A"}]}, "Q«A$»"),
        ({"system": "S", "messages": [Q, A]}, f"s:S$\n{CHAT}"),
        ({"system": "S", "messages": [turn("system", "T"), Q, A]}, f"s:S\n\nT$\n{CHAT}"),
        ({"messages": [turn("developer", "S"), Q, A]}, f"s:S$\n{CHAT}"),
        *(
            ({"messages": [Q, A | {flag: value}, Q, A | {flag: not value}]}, f"u:Q$\na:A$\n{CHAT}")
            for flag, value in {"train": False, "loss": False, "loss_mask": 0, "masked": True}.items()
        ),
        ({"messages": [Q | {"masked": True, "images": []}, A], "label": True}, CHAT),
        ({"messages": [Q, turn("assistant", "", weight=0), Q, A]}, f"u:Q$\na:$\n{CHAT}"),
        ({"messages": [Q, A | {"tool_calls": "[]"}]}, CHAT),
        (ALPACA | {"output": [{"type": "output_text", "text": "A"}]}, CHAT),
        (ALPACA | {"output": [{"type": "text", "text": "A"}]}, CHAT),
        ({"segments": [{"label": True, "text": "PQ", "loss": False}, {"label": True, "text": "A"}]}, "PQ«A$»"),
        ({"text": "ab", "label": 0}, "a«b$»"),
        ({"messages": [Q, A | {"weight": 0}, Q, A, Q]}, f"u:Q$\na:A$\n{CHAT}"),
    ],
)
def test_all_of_a_record_reaches_the_model(preview, record, expected):
    assert preview([record]) == [expected]


def test_fields_can_be_named_but_a_reply_keeps_its_question(preview, capsys):
    record = {"text": "tu", "body": "bc", "messages": [Q, A], "chosen": [Q, A, Q, A], "q": "Q", "a": "A"}
    assert preview([record], text_field="body") == ["b«c$»"]
    assert "doesn't see these fields" in capsys.readouterr().out
    assert preview([record], text_field="chosen") == [f"{CHAT}\n{CHAT}"]
    assert preview([record], text_field="a", prompt_field="q") == [CHAT]
    assert preview([ALPACA], text_field="output") == [CHAT]
    assert preview([{"prompt": [Q], "chosen": [A], "rejected": [A]}], text_field="chosen") == [CHAT]


def test_a_label_is_a_class_once_the_field_to_learn_is_named(preview):
    assert preview([{"text": "ab", "label": False}], text_field="text") == ["a«b$»"]
    assert preview([ALPACA | {"label": 0}], text_field="output") == [CHAT]


def test_unknown_fields_of_a_turn_are_listed(preview, capsys):
    assert preview([{"messages": [Q | {"language": "en"}, A | {"toxic": False, "train": True}]}]) == [CHAT]
    assert re.search("fields of turns .*: language, toxic.$", capsys.readouterr().out)


@pytest.mark.parametrize("text", ["hi", "<s>hi", "hi<|endoftext|>", "<s>hi<|endoftext|>"])
def test_a_document_has_one_start_and_one_end_token(llama, preview, text):
    llama.added = [("<s>", True)]
    llama.start_with("<s>", 264)
    assert preview([{"text": text}, {"prompt": text[:-1], "completion": text[-1]}])[0] == "<s>«hi$»"
    assert preview([{"text": "hi<|endoftext|>\n"}]) == ["<s>«hi$\n»"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"body": "a"}, "has: body.*text_field"),
        ({"text": None}, "no 'messages'"),
        ({"text": 5}, "'text' is 5"),
        ({"instruction": "Q"}, "one half of a request"),
        (ALPACA | {"output": " "}, "teach the model to say nothing"),
        (ALPACA | {"text": "A passage."}, "which the text lacks"),
        ({"text": "Q", "answer": "A"}, "'answer', which the text lacks"),
        ({"instruction": "Q", "text": "A"}, "'instruction', which the text lacks"),
        ({"messages": [Q, A, Q], "response": "B"}, "'response', which would be lost"),
        ({"prompt": "Q", "completion": "A", "label": False}, "should not be learned"),
        ({"messages": [Q, A], "label": False}, "should not be learned"),
        ({"messages": [Q, A], "kto_tag": "False"}, "should not be learned"),
        ({"text": "A", "label": False}, "should not be learned.*text_field"),
        (ALPACA | {"label": 0}, "should not be learned.*text_field"),
        (ALPACA | {"loss": False}, "should not be learned"),
        ({"messages": [Q, A], "loss_mask": [0, 0]}, "should not be learned"),
        ({"messages": [Q, A | {"mask": 1}]}, "'mask', which may say what is to be learned"),
        ({"messages": [Q, A | {"calculate_loss": "false"}]}, "may say what is to be learned"),
        ({"messages": [Q, A | {"isMasked": True}]}, "may say what is to be learned"),
        ({"messages": [Q, A | {"loss_mask": [0, 1]}]}, "must be 1 or true"),
        ({"messages": [Q | {"masked": False}, A]}, "only the assistant's"),
        ({"messages": [Q, turn("assistant", [{"text": "A", "loss": False}])]}, "part of a message is marked"),
        ({"messages": [Q | {"images": ["cat.png"]}, A]}, "read only text"),
        ({"messages": [turn("user", [{"text": "Q", "image_url": "cat.png"}]), A]}, "read only text"),
        ({"messages": [Q | {"image_base64": "AAAA"}, A]}, "read only text"),
        (ALPACA | {"Image": "cat.png"}, "read only text"),
        ({"messages": [Q, turn("assistant", [{"type": "thinking", "text": "hm"}, {"text": "A"}])]}, "Only text parts"),
        ({"messages": [Q, turn("assistant", "", tool_calls="[]")]}, "say nothing"),
        ({"prompt": "Q", "completion": "A", "audio": "a.wav"}, "read only text"),
        *(
            ({"messages": [Q, turn("assistant", empty), Q, A]}, "teach the model to say nothing")
            for empty in ("", " \n", [], [{"type": "text", "text": ""}], "<think>hm</think>\n")
        ),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": ""}]}, "say nothing"),
        ({"prompt": [Q], "completion": [turn("assistant", "", reasoning_content="hm")]}, "say nothing"),
        (ALPACA | {"history": [["q", ""]]}, "say nothing"),
        ({"messages": [Q, A | {"notes": json.loads(DEEP)}]}, "nested over 64 levels"),
        ({"messages": [Q, A], "tools": DEEP}, "nested over 64 levels"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "one half of a request"),
        ({"question": "Q", "choices": ["A", "B"], "answer": 1}, "'choices', which would be lost"),
        (ALPACA | {"question": "Why?"}, "'question', which would be lost"),
        ({"messages": [Q, A], "images": ["cat.png"]}, "read only text"),
        ({"messages": "hello"}, "must be a list"),
        ({"messages": [{"text": "a"}]}, "is not a message"),
        ({"messages": [turn("Assistant", "a")]}, "Did you mean assistant"),
        ({"messages": [turn("assistant", [{"type": "image"}])]}, "must be text"),
        ({"messages": [Q, turn("assistant", None)]}, "must be text"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "weight 0.5"),
        ({"messages": [Q | {"train": True}, A]}, "only the assistant's"),
        ({"messages": [Q, A | {"train_detail": [{"begin_offset": 0}]}]}, "learned whole"),
        ({"messages": [Q, A | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "must be an object"),
        ({"messages": [Q]}, "no assistant's turn"),
    ],
)
def test_a_record_that_would_lose_something_is_refused_by_its_line(preview, record, message):
    with pytest.raises(UserError, match=f"data.jsonl, line 2: .*{message}"):
        preview([ALPACA, record])


def test_bad_records_are_skipped_on_request_and_counted(llama, preview, capsys):
    records = [{"body": "a"}, ALPACA, {"messages": [Q, A], "tools": [{"name": "f"}]}]
    assert preview(records, skip_bad_records=True) == [CHAT]
    assert "Skipped 2 of the records" in capsys.readouterr().out
    del llama.settings["chat_template"]
    with pytest.raises(UserError, match="need a chat template"):
        preview([{"text": "ab"}, ALPACA], skip_bad_records=True)


def test_the_command_line_previews_without_weights_or_a_workdir(llama, lines_file, command_line):
    flags = ["--config", "finetune_llama", f"--config.pretrained={llama.write()}"]
    (llama.folder / "model.safetensors").unlink()
    dataset = lines_file([ALPACA, ALPACA, {"never": "read"}])
    status, printed, _ = command_line(*flags, f"--config.dataset={dataset}", "--preview", 2)
    example = "u:Q<|endoftext|>\na:«A<|endoftext|>»"
    assert (status, printed) == (0, f"--- Example 1: 9 tokens\n{example}\n--- Example 2: 9 tokens\n{example}\n")
    assert command_line(*flags, "--preview", 0)[0] == command_line("--config", "default", "--preview", 1)[0] == 2
