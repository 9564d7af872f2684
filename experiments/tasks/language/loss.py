"""Scores a batch of tokens without ever holding all of its logits."""

import math

import jax
import jax.numpy as jnp
import optax

from ..task import Batch
from .attention import Context
from .chunks import map_chunks
from .decoder import Decoder

_LEAST_CHUNK_TOKENS = 128  # With fewer, reading the head's weights takes longer than multiplying by them.


def row_scores(
    model: Decoder, batch: Batch, dropout_key: jax.Array | None = None, *, accuracy: bool = False, fused: bool = False
) -> dict[str, jax.Array]:
    """Each row's `loss`, and on request its `accuracy`, on its `tokens` after the first.

    They are means, or sums by the batch's `weights` if it has them. Training goes without the accuracy, because a
    head that feeds an `argmax` is planned with wider results.
    """
    hidden = model.hidden_states(batch["tokens"][:, :-1], dropout_key, context_of(batch, fused))
    return scores_of_hidden_states(model, hidden, batch, accuracy=accuracy)


def context_of(batch: Batch, fused: bool = False) -> Context:
    """Packed rows have `positions` and `ends`. Any other row is one text."""
    if "positions" in batch:
        return Context(batch["positions"], batch["ends"], is_fused=fused)
    return Context(jnp.arange(batch["tokens"].shape[1] - 1)[None], is_fused=fused)


def scores_of_hidden_states(
    model: Decoder, hidden: jax.Array, batch: Batch, *, accuracy: bool = False
) -> dict[str, jax.Array]:
    targets = batch["tokens"][:, 1:]

    def score(_: jax.Array, hidden: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        logits = model.logits(hidden).astype(jnp.float32)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return {"loss": loss} | ({"accuracy": logits.argmax(axis=-1) == targets} if accuracy else {})

    # A chunk's logits have about twice as many entries as the hidden states.
    count = math.ceil(model.architecture.vocab_size / (2 * hidden.shape[-1]))
    scores = map_chunks(score, hidden, targets, most=min(count, targets.size // _LEAST_CHUNK_TOKENS))
    if "weights" in batch:
        return {name: (x * batch["weights"]).sum(axis=-1) for name, x in scores.items()}
    return {name: x.mean(axis=-1) for name, x in scores.items()}
