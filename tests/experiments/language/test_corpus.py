import numpy as np
import pytest

from scaled_training.experiments.errors import UserError
from scaled_training.experiments.tasks.language import tokenizer
from scaled_training.experiments.tasks.language.corpus import Corpus
from scaled_training.experiments.tasks.language.tokenizer import CharacterTokenizer


def counting_corpus(length=1000, sequence_length=10, validation_fraction=0.1):
    """Every character is different, so a token's id is its position in the text."""
    text = "".join(chr(0x4E00 + i) for i in range(length))
    return Corpus(
        text, CharacterTokenizer(text), sequence_length=sequence_length, validation_fraction=validation_fraction
    )


def test_an_epoch_predicts_each_token_at_most_once_and_none_from_validation():
    corpus = counting_corpus()
    epochs = [corpus.train_rows(step, batch_size=89, seed=0) for step in range(60)]
    for rows in epochs:
        assert (np.diff(rows) == 1).all()
        assert len(np.unique(rows[:, 1:])) == 890
    assert not np.array_equal(epochs[0] // 10, epochs[1] // 10)
    np.testing.assert_array_equal(np.unique(epochs), np.arange(900))


def test_rows_depend_only_on_seed_and_position():
    in_order = np.concatenate([counting_corpus().train_rows(step, 7, seed=3) for step in range(30)])
    np.testing.assert_array_equal(counting_corpus().train_rows(6, 14, seed=3), in_order[84:98])
    assert not np.array_equal(counting_corpus().train_rows(6, 14, seed=4), in_order[84:98])


def test_validation_covers_every_whole_row_or_an_even_spread():
    corpus = counting_corpus()
    batches = list(corpus.validation_rows(4))
    assert [len(batch) for batch in batches] == [4, 4, 1]
    np.testing.assert_array_equal(np.concatenate(batches)[:, 1:].ravel(), np.arange(901, 991))
    assert next(corpus.validation_rows(4, max_tokens=30))[:, 0].tolist() == [900, 930, 960]


def test_the_shortest_usable_text_has_one_row_in_each_part():
    corpus = counting_corpus(22, validation_fraction=0.5)
    assert corpus.train_rows(5, 2, seed=0).tolist() == [list(range(11))] * 2
    assert next(corpus.validation_rows(4)).tolist() == [list(range(11, 22))]
    with pytest.raises(UserError, match="training part has 10 tokens, and one sequence takes 11"):
        counting_corpus(21, validation_fraction=0.5)


def test_the_fingerprint_follows_the_text():
    assert counting_corpus().fingerprint() == counting_corpus().fingerprint() != counting_corpus(1001).fingerprint()


def test_characters_round_trip_across_pieces_and_through_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "PIECE_LENGTH", 3)
    CharacterTokenizer("b🎭a\né").save(tmp_path)
    characters = CharacterTokenizer.load(tmp_path)
    assert characters.encode("ab🎭\néab").tolist() == [1, 2, 4, 0, 3, 1, 2]
    assert characters.decode([1, 2, 4, 0, 3]) == "ab🎭\né"
    with pytest.raises(UserError, match="lacks the characters 'cz'"):
        characters.encode("zac")
