import numpy as np

from scaled_training.experiments.tasks.language.sampling import sample


def test_greedy_sampling_sees_the_latest_tokens_in_windows_of_one_length():
    def sum_of_context(window, position):
        assert window.shape == (3,)
        return np.eye(100)[window[: position + 1].sum()]

    tokens = sample(sum_of_context, [1], num_tokens=6, context_length=3, temperature=0, seed=0)
    assert tokens == [1, 1, 2, 4, 7, 13, 24]


def test_tokens_follow_the_softmax_at_the_temperature():
    tokens = sample(lambda *_: np.log([1, 2, 3]), [0], num_tokens=4000, context_length=1, temperature=0.5, seed=0)
    np.testing.assert_allclose(np.bincount(tokens[1:]) / 4000, np.array([1, 4, 9]) / 14, atol=0.02)


def test_sampling_ends_at_a_stop_token_that_it_draws():
    def next_number(window, position):
        return np.eye(9)[window[position] + 1]

    assert sample(next_number, [1], num_tokens=6, context_length=9, temperature=0, seed=0, stop=[1, 3]) == [1, 2, 3]


def test_nothing_is_sampled_from_logits_that_are_not_finite():
    assert sample(lambda *_: np.array([0, np.nan]), [1], num_tokens=3, context_length=2, temperature=1, seed=0) == [1]
