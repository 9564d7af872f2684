"""Scores a batch of tokens without ever holding all of its logits."""

import math

import jax
import jax.numpy as jnp
import optax

from ..task import Batch
from .decoder import Decoder

_LEAST_CHUNK_TOKENS = 128  # With fewer, reading the head's weights takes longer than multiplying by them.


def row_scores(model: Decoder, batch: Batch, dropout_key: jax.Array | None = None) -> dict[str, jax.Array]:
    """Each row's `loss` and `accuracy` on its `tokens` after the first.

    They are means, or sums by the batch's `weights` if it has them. It may also have `positions`.
    """
    inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    hidden = model.hidden_states(inputs, dropout_key, batch.get("positions"))

    def score(chunk: tuple[jax.Array, jax.Array]) -> dict[str, jax.Array]:
        logits = model.logits(chunk[0]).astype(jnp.float32)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, chunk[1])
        return {"loss": loss, "accuracy": logits.argmax(axis=-1) == chunk[1]}

    rows, length, features = hidden.shape
    # A chunk's logits have about twice as many entries as the hidden states.
    count = min(math.ceil(model.architecture.vocab_size / (2 * features)), targets.size // _LEAST_CHUNK_TOKENS, length)
    if count > 1:
        chunks = jax.lax.map(jax.checkpoint(score, prevent_cse=False), (_cut(hidden, count), _cut(targets, count)))
        scores = {name: x.swapaxes(0, 1).reshape(rows, -1)[:, :length] for name, x in chunks.items()}
    else:
        scores = score((hidden, targets))
    if "weights" in batch:
        return {name: (x * batch["weights"]).sum(axis=-1) for name, x in scores.items()}
    return {name: x.mean(axis=-1) for name, x in scores.items()}


def _cut(x: jax.Array, most: int) -> jax.Array:
    """Stacks chunks of every row's positions. Rows stay whole, as they may be spread over devices."""
    size = math.ceil(x.shape[1] / most)
    padded = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2))
    return padded.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)
