"""From tokens to rows: splitting, cutting, packing, the defaults that follow the data, and the cache."""

import math
import os
import random
import tracemalloc

import numpy as np
import pytest

from scaled_training.experiments import UserError, load_config
from scaled_training.experiments.tasks.language.data import prepare, text
from scaled_training.experiments.tasks.language.data.corpus import Corpus
from scaled_training.experiments.tasks.language.data.examples import Example
from scaled_training.experiments.tasks.language.data.packing import PackedRows
from scaled_training.experiments.tasks.language.data.reading import Encoder
from scaled_training.experiments.tasks.language.data.store import ExampleStore
from scaled_training.experiments.tasks.language.task import LanguageTask
from scaled_training.experiments.tasks.language.tokenizer import CharacterTokenizer
from scaled_training.experiments.tasks.readers import files

COUNTING = "".join(chr(0x4E00 + i) for i in range(1001))  # A token's id is its position in the text.


def corpus_of(dataset, characters, **fields):
    config = load_config("shakespeare", dataset=str(dataset), **fields)
    encoder = Encoder(CharacterTokenizer(characters))
    return prepare.training_corpus(prepare.find_datasets(config), encoder, config.sequence_length, config)


@pytest.fixture
def counting(tmp_path):
    def corpus(length=1000, **fields):
        (tmp_path / "text.txt").write_text(COUNTING[:length], encoding="utf-8")
        return corpus_of(tmp_path / "text.txt", COUNTING, sequence_length=10, **fields)

    return corpus


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def targets(batch):
    return batch["tokens"][:, 1:][batch["weights"] > 0]


def test_an_epoch_predicts_each_token_at_most_once_and_none_from_validation(counting):
    rows = counting().train
    epochs = [rows.train_batch(step, batch_size=89, seed=0)["tokens"] for step in range(60)]
    for epoch in epochs:
        assert (np.diff(epoch) == 1).all()
        assert len(np.unique(epoch[:, 1:])) == 890
    assert not np.array_equal(epochs[0] // 10, epochs[1] // 10)
    np.testing.assert_array_equal(np.unique(epochs), np.arange(900))


def test_rows_depend_only_on_seed_and_position(counting):
    in_order = joined(counting().train.train_batch(step, 7, seed=3) for step in range(14))["tokens"]
    np.testing.assert_array_equal(counting().train.train_batch(6, 14, seed=3)["tokens"], in_order[84:98])
    assert not np.array_equal(counting().train.train_batch(6, 14, seed=4)["tokens"], in_order[84:98])


def test_validation_covers_every_token_or_an_even_spread(counting):
    rows = counting().validation
    assert [len(batch["tokens"]) for batch in rows.validation_batches(4, 0)] == [4, 4, 2]
    batch = joined(rows.validation_batches(4, 0))
    np.testing.assert_array_equal(targets(batch), np.arange(901, 1000))
    np.testing.assert_allclose(batch["weights"][batch["weights"] > 0], 10 / 99)
    assert next(rows.validation_batches(4, max_tokens=30))["tokens"][:, 0].tolist() == [900, 930, 960]


def test_the_shortest_usable_text_has_one_row_to_train_on(counting):
    corpus = counting(22, validation_fraction=0.5)
    assert corpus.train.train_batch(5, 2, seed=0)["tokens"].tolist() == [list(range(11))] * 2
    assert next(corpus.validation.validation_batches(4, 0))["tokens"].tolist() == [list(range(11, 22))]
    with pytest.raises(UserError, match="training part has 10 tokens, and one sequence takes 11"):
        counting(21, validation_fraction=0.5)


def test_a_validation_dataset_is_held_out_in_place_of_the_end(counting, lines_file, tmp_path):
    validation = lines_file([{"text": COUNTING[5:8]}])
    with pytest.raises(UserError, match=r"data.jsonl, line 1: .*lacks the characters '\\n'"):
        counting(validation_dataset=validation)
    (tmp_path / "other.txt").write_text(COUNTING[5:8], encoding="utf-8")
    corpus = counting(validation_dataset=str(tmp_path / "other.txt"))
    assert corpus.train.num_tokens == 1000
    assert targets(joined(corpus.validation.validation_batches(4, 0))).tolist() == [6, 7]
    assert corpus_of(tmp_path / "*.txt", COUNTING, validation_dataset=tmp_path / "other.txt").train.num_tokens == 1000
    with pytest.raises(UserError, match="leaves no file to train on"):
        counting(validation_dataset=str(tmp_path / "text.txt"))


def test_data_is_tokenized_once_until_it_changes_or_its_tokens_are_cut_short(counting, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    encode, encoded = CharacterTokenizer.encode, []
    monkeypatch.setattr(CharacterTokenizer, "encode", lambda self, text: encoded.append(text) or encode(self, text))
    assert counting().fingerprint() == counting(seed=1).fingerprint()
    assert "".join(encoded) == COUNTING[:1000]
    (tokens,) = tmp_path.glob("scaled-training/tokens/*/train")
    tokens.write_bytes(tokens.read_bytes()[:-4])
    assert counting().train.num_tokens == 900
    fingerprint = counting().fingerprint()
    os.utime(tokens.parent, (0, 0))
    assert counting(1001).fingerprint() != fingerprint
    assert not tokens.exists()


@pytest.mark.parametrize("line", ["{}\n", '{{"text": "{}"}}\n'], ids=["text", "records"])
def test_preparing_holds_a_small_part_of_the_data(line, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 2**12)
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 2**12)
    path = tmp_path / "data"
    path.write_text(line.format("ab " * 1000) * 400)
    corpus_of(tmp_path / "data", "ab \n", sequence_length=4000, skip_bad_records=True)  # Imports and caches settle.
    tracemalloc.start()
    corpus_of(path, "ab \n", sequence_length=4000).train.train_batch(0, 2, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_characters_round_trip_through_a_file(tmp_path):
    CharacterTokenizer("b🎭a\né").save(tmp_path)
    characters = CharacterTokenizer.load(tmp_path)
    assert characters.encode("ab🎭\néab").tolist() == [1, 2, 4, 0, 3, 1, 2]
    assert characters.decode([1, 2, 4, 0, 3]) == "ab🎭\né"
    with pytest.raises(UserError, match="lacks the characters 'cz'"):
        characters.encode("zac")


def packed(folder, examples, sequence_length):
    ExampleStore.write(folder, ([example] for example in examples))
    return PackedRows(ExampleStore(folder), range(len(examples)), sequence_length)


def test_packing_keeps_each_target_once_after_its_own_tokens(tmp_path):
    """Token ids count up through the examples, with gaps between them."""
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(2, 30, 60), 11, 12]
    examples = [Example(100 * i + np.arange(n, dtype=np.int32), rng.random(n) < 0.6) for i, n in enumerate(lengths)]
    expected = np.concatenate([example.tokens[1:][example.is_target[1:]] for example in examples])
    rows = packed(tmp_path, examples, sequence_length=10)
    held_out = joined(rows.validation_batches(7, max_tokens=0))
    assert len(held_out["tokens"]) < 1.15 * sum(lengths) / 10

    epoch = rows.train_batch(3, batch_size=rows.rows_per_epoch, seed=0)
    assert not np.array_equal(epoch["tokens"], held_out["tokens"])
    for batch in (held_out, epoch):
        tokens, weights = batch["tokens"], batch["weights"]
        np.testing.assert_array_equal(np.sort(targets(batch)), expected)
        np.testing.assert_allclose(weights[weights > 0], len(tokens) / len(expected))
        for row, column in zip(*np.nonzero(weights), strict=True):
            seen = tokens[row, : column + 1][batch["ends"][row, : column + 1] > column]
            assert (tokens[row, column + 1] - seen).tolist() == list(range(batch["positions"][row, column] + 1, 0, -1))


def test_the_fingerprint_follows_tokens_targets_and_the_split(tmp_path):
    def fingerprint(examples, boundary):
        ExampleStore.write(tmp_path, ([example] for example in examples))
        train, validation = (
            PackedRows(ExampleStore(tmp_path), part, 4) for part in (range(boundary), range(boundary, 3))
        )
        return Corpus(train, validation, 3, frozenset(), False).fingerprint()

    a, b, c = (Example(np.array([1, x], np.int32), np.array([y, True])) for x, y in [(2, True), (3, True), (2, False)])
    splits = [([a, a, a], 1), ([a, a, a], 2), ([a, a, b], 1), ([a, a, c], 1)]
    assert len({fingerprint(*split) for split in 2 * splits}) == 4


@pytest.fixture
def chats(llama, lines_file):
    """Questions of 10 to 40 words, and replies of 40 to 160."""
    rng = random.Random(0)
    records = [
        {"question": "a" + " the" * rng.randint(10, 40), "answer": " cat" * rng.randint(40, 160)} for _ in range(100)
    ]
    llama.config["max_position_embeddings"] = 2048

    def task(**fields):
        return LanguageTask(
            load_config("finetune_llama", pretrained=llama.write(), dataset=lines_file(records), **fields)
        )

    return records, task


def test_by_default_every_reply_is_learned_once_after_its_whole_question(llama, chats):
    records, task = chats[0], chats[1]()
    assert task.units_per_example == 256
    assert task.total_steps * task.epochs_per_step == pytest.approx(1, abs=task.epochs_per_step)
    rows = joined(map(task.train_batch, range(task.total_steps)))
    rows = {name: array[: task.corpus.train.rows_per_epoch] for name, array in rows.items()}
    ends = (rows["tokens"][:, 1:] == 263) & (rows["weights"] > 0)
    lengths = [record["question"].count(" ") + record["answer"].count(" ") + 6 for record in records[:90]]
    assert sorted(rows["positions"][ends]) == sorted(lengths)
    assert chats[1](num_epochs=2.5).total_steps == math.ceil(2.5 / task.epochs_per_step)


def test_a_conversation_is_cut_only_on_request(llama, chats, capsys):
    llama.config["max_position_embeddings"] = 200
    with pytest.raises(UserError, match=r"data.jsonl, line \d+: It has 2\d\d tokens, and the model has 200 positions"):
        chats[1]()
    assert chats[1](skip_bad_records=True).units_per_example == 200
    chats[1](sequence_length=100)
    assert "are longer than sequence_length" in capsys.readouterr().out
