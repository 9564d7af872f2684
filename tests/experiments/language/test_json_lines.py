import gzip
import json

import numpy as np
import pytest

from scaled_training.experiments.errors import UserError
from scaled_training.experiments.tasks.language import text
from scaled_training.experiments.tasks.language.json_lines import Conversation, load_dataset
from scaled_training.experiments.tasks.language.packing import Example, PackedCorpus

DOCUMENTS = ["Café\u2028naïve", 'two\n"lines"']
LINES = "".join(json.dumps({"id": 1, "text": document}, ensure_ascii=False) + "\n" for document in DOCUMENTS)
REPLY = {"role": "assistant", "content": "b"}


@pytest.fixture
def load(tmp_path):
    def load(content, name="data.jsonl", text_field=""):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_dataset(str(tmp_path / name), "utf-8", text_field)

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.jsonl", LINES.rstrip()),
        ("DATA.JSONL", LINES.replace("\n", "\r\n\r\n")),
        ("data.ndjson", LINES.encode("utf-16")),
        ("data.jsonl.txt", "\ufeff" + LINES.replace("\n", "\n\ufeff", 1)),
        ("data.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("data.json", LINES.replace("é", "e\\u0301").replace("\\n", "\\r\\n") + '{"text": " "}'),
    ],
    ids=["unended", "crlf", "utf-16", "joined", "gzip", "escaped"],
)
def test_documents_read_the_same_however_they_were_saved(load, name, content):
    assert list(load(content, name).values()) == DOCUMENTS


def test_text_field_chooses_the_field_and_messages_come_first_without_it(load):
    line = json.dumps({"text": "t", "body": "b", "messages": [REPLY], "chosen": [REPLY, REPLY]})
    assert load(line) == {1: Conversation([REPLY])}
    assert load(line, text_field="text") == {1: "t"}
    assert load(line, "unnamed", text_field="body") == {1: "b"}
    assert load(line, text_field="chosen") == {1: Conversation([REPLY, REPLY])}
    assert load("prose", "play.txt", text_field="body") == "prose"


def test_content_in_parts_and_null_fields_read_like_plain_ones(load):
    message = {"role": "assistant", "content": [{"type": "text", "text": "b"}], "tool_calls": None}
    assert load(json.dumps({"messages": [message], "text": None})) == {1: Conversation([REPLY])}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("To be, or not to be", "not JSON"),
        ('{"text": "cut', "Unterminated string"),
        ('[{"text": "a"}]', "not an object"),
        ('{"body": "a"}', "text_field.* has: body"),
        ('{"text": null}', "no 'messages' or 'text'"),
        ('{"text": 5}', "'text' is 5"),
        ('{"text": "a", "text": "b"}', "appears twice"),
        ('{"text": "\\ud83c"}', "half of a character"),
        ('{"messages": "[]"}', "must be a list of messages"),
        ('{"messages": [{"from": "gpt", "value": "a"}]}', "is not a message"),
        ('{"messages": [{"role": "Assistant", "content": "a"}]}', "Did you mean assistant"),
        ('{"messages": [{"role": "assistant", "content": [{"type": "image"}]}]}', "must be text"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "weight 0.5"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no assistant's turn"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(load, line, message):
    with pytest.raises(UserError, match=f"data.jsonl, line 4: .*{message}"):
        load(f"{LINES}\n{line}\n{LINES}")


def test_a_cut_or_oversized_gzip_file_is_refused(load, monkeypatch):
    with pytest.raises(UserError, match="damaged gzip"):
        load(gzip.compress(LINES.encode())[:-9])
    monkeypatch.setattr(text, "MAX_BYTES", 500)
    with pytest.raises(UserError, match="unpacks to more than 500 bytes"):
        load(gzip.compress(100 * LINES.encode()))


def test_packing_keeps_each_target_once_after_its_own_tokens():
    """Token ids count up through the examples, with gaps between them."""
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(2, 30, 60), 11, 12]
    examples = [Example(100 * i + np.arange(n, dtype=np.int32), rng.random(n) < 0.6) for i, n in enumerate(lengths)]
    targets = np.concatenate([example.tokens[1:][example.is_target[1:]] for example in examples])
    corpus = PackedCorpus(examples, examples, sequence_length=10)
    batches = list(corpus.validation_batches(7, max_tokens=0))
    held_out = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert len(held_out["tokens"]) < 1.15 * sum(lengths) / 10

    epoch = corpus.train_batch(3, batch_size=len(held_out["tokens"]), seed=0)
    assert not np.array_equal(epoch["tokens"], held_out["tokens"])
    for batch in (held_out, epoch):
        tokens, positions, weights = batch["tokens"], batch["positions"], batch["weights"]
        np.testing.assert_array_equal(np.sort(tokens[:, 1:][weights > 0]), targets)
        np.testing.assert_allclose(weights[weights > 0], len(tokens) / len(targets))
        rows, columns = np.nonzero(weights)
        seen = positions[rows, columns]
        np.testing.assert_array_equal(tokens[rows, columns - seen], tokens[rows, columns + 1] - 1 - seen)
        assert (positions[rows, columns - seen] == 0).all()


def test_the_fingerprint_follows_tokens_targets_and_the_split():
    a, b, c = (Example(np.array([1, x], np.int32), np.array([y, True])) for x, y in [(2, True), (3, True), (2, False)])
    splits = [([a], [a, a]), ([a, a], [a]), ([a], [a, b]), ([a], [a, c])]
    assert len({PackedCorpus(*split, sequence_length=4).fingerprint() for split in 2 * splits}) == 4
