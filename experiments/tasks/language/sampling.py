"""Continues a prompt, one token at a time."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx


def sample(
    logits_after: Callable[[np.ndarray, int], np.ndarray],
    prompt: Sequence[int],
    *,
    num_tokens: int,
    context_length: int,
    temperature: float,
    seed: int,
    stop: Collection[int] = (),
) -> list[int]:
    """The prompt and `num_tokens` more, or as far as a token in `stop`. A temperature of 0 takes the likeliest token.

    `logits_after(window, position)` gives a causal model's logits for the token after `window[position]`. Every
    window has the same length, so a jitted function compiles once. Sampling stops early if the logits aren't finite.
    """
    tokens = list(prompt)
    window_length = min(context_length, len(tokens) + num_tokens)
    rng = np.random.default_rng(seed)
    for _ in range(num_tokens):
        context = tokens[-window_length:]
        window = np.pad(np.array(context, np.int32), (0, window_length - len(context)), mode="edge")
        logits = np.asarray(logits_after(window, len(context) - 1), np.float64)
        if not np.isfinite(logits).all():
            break
        # The largest of logits plus Gumbel noise is a draw from their softmax.
        tokens.append(int(np.argmax(logits + temperature * rng.gumbel(size=logits.shape))))
        if tokens[-1] in stop:
            break
    return tokens


class CachedLogits:
    """A model as `sample`'s `logits_after`. It keeps keys and values, so one more token costs one token's work.

    Once the window slides, every token stands at a new position, and all of it is read again.
    """

    def __init__(self, graphdef: nnx.GraphDef, params: Any, under_policy: Callable[..., Any], vocab_size: int) -> None:
        def read(params: Any, tokens: jax.Array, cache: jax.Array, start: jax.Array, last: jax.Array) -> Any:
            model = nnx.merge(graphdef, params)
            hidden, cache = model.extend(tokens[None], cache, start)
            # Some models pad their embeddings with rows that no token has.
            return model.logits(hidden[0, last])[:vocab_size], cache

        self._graphdef, self._params = graphdef, params
        self._read = jax.jit(under_policy(read), donate_argnums=2)
        self._cache: Any = None
        self._cached: list[int] = []

    def __call__(self, window: np.ndarray, position: int) -> np.ndarray:
        if self._cached and self._cached == window[:position].tolist():
            tokens, start = window[position : position + 1], position
        else:
            tokens, start = window, 0
            self._cache = nnx.merge(self._graphdef, self._params).empty_cache(len(window))
        logits, self._cache = self._read(self._params, tokens, self._cache, np.int32(start), np.int32(position - start))
        self._cached = window[: position + 1].tolist()
        return logits
