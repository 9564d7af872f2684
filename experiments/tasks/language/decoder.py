"""What GPT-2 and Llama share: their interface, causal attention with a cache, and adapters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from .chunks import map_chunks

_tanh_gelu = functools.partial(nnx.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(nnx.gelu, approximate=False),
    "gelu_fast": _tanh_gelu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": nnx.relu,
    "silu": nnx.silu,
    "swish": nnx.silu,
}
INIT_STDDEV = 0.02
_CHUNK_QUERIES = 512  # In a long context, the scores of all queries would outweigh the rest of a layer.


@dataclasses.dataclass(frozen=True)
class Adapters:
    """LoRA: every linear layer of a block adds `alpha / rank * x @ lora_a @ lora_b` to its result."""

    rank: int
    alpha: float

    @property
    def multiplier(self) -> float:
        return self.alpha / self.rank


class Linear(nnx.Linear):
    """Flax's, with an adapter if there are `adapters`."""

    def __init__(self, in_features: int, out_features: int, adapters: Adapters | None, rngs: nnx.Rngs, **options: Any):
        super().__init__(in_features, out_features, rngs=rngs, **options)
        self.adapters = adapters
        if adapters:
            as_peft = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # so that its rates carry over
            self.lora = nnx.LoRA(in_features, adapters.rank, out_features, a_initializer=as_peft, rngs=rngs)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        outputs = super().__call__(inputs, out_sharding)
        return outputs + self.adapters.multiplier * self.lora(inputs) if self.adapters else outputs


class Context(NamedTuple):
    """Where the tokens of a call stand."""

    positions: jax.Array  # (batch or 1, length), counted from the start of each token's document
    mask: jax.Array  # (batch or 1, length, keys): what each token may attend to
    start: jax.Array | int  # the first token's place in the cache


class ResidualBlock(nnx.Module):
    """Adds attention to the stream, and then an MLP. Each branch normalizes its own input."""

    def __init__(self, dropout_rate: float):
        self.dropout = nnx.Dropout(dropout_rate)

    def __call__(
        self, x: jax.Array, context: Context, cache: jax.Array | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        weights_key, attention_key, mlp_key = split_key(dropout_key, 3)
        dropout = functools.partial(self.dropout, deterministic=dropout_key is None)
        attended, cache = self.attention_branch(x, context, cache, weights_key)
        x = x + dropout(attended, rngs=attention_key)
        return x + dropout(self.mlp_branch(x), rngs=mlp_key), cache

    def attention_branch(self, x: jax.Array, *arguments: Any) -> tuple[jax.Array, Any]:
        raise NotImplementedError

    def mlp_branch(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError


class Decoder(nnx.Module):
    """A decoder-only transformer: `(batch, length)` token ids to `(batch, length, vocab_size)` next-token logits.

    Its only variables are parameters. Dropout is on when a call is given a `dropout_key`. A cache has the shape
    `(layers, 2, batch, capacity, key-value heads, head features)`, and holds keys and values.
    """

    architecture: Any

    def __call__(self, tokens: jax.Array, dropout_key: jax.Array | None = None) -> jax.Array:
        return self.logits(self.hidden_states(tokens, dropout_key))

    def hidden_states(
        self, tokens: jax.Array, dropout_key: jax.Array | None = None, positions: jax.Array | None = None
    ) -> jax.Array:
        """Where `positions` return to 0, another document begins, which sees nothing of the ones before."""
        length = tokens.shape[-1]
        if length > self.architecture.max_length:
            raise ValueError(f"Got {length} tokens, but the model has {self.architecture.max_length} positions.")
        positions = jnp.arange(length)[None] if positions is None else positions
        return self.transform(tokens, _context(positions, 0, length), None, dropout_key)[0]

    def empty_cache(self, capacity: int) -> jax.Array:
        shape = self.architecture
        return jnp.zeros((shape.num_layers, 2, 1, capacity, shape.num_key_value_heads, shape.head_features))

    def extend(self, tokens: jax.Array, cache: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The hidden states of tokens that follow the first `start` in the cache, and the cache with them in it."""
        positions = start + jnp.arange(tokens.shape[-1])[None]
        return self.transform(tokens, _context(positions, start, cache.shape[3]), cache, None)

    def transform(
        self, tokens: jax.Array, context: Context, cache: jax.Array | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """The last hidden states, and the new cache."""
        raise NotImplementedError

    def logits(self, hidden_states: jax.Array) -> jax.Array:
        raise NotImplementedError


def _context(positions: jax.Array, start: jax.Array | int, num_keys: int) -> Context:
    distances = start + jnp.arange(positions.shape[-1])[:, None] - jnp.arange(num_keys)
    return Context(positions, (distances >= 0) & (distances <= positions[..., None]), start)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    context: Context,
    cache: jax.Array | None,
    dropout_key: jax.Array | None,
    dropout_rate: float,
) -> tuple[jax.Array, jax.Array | None]:
    """Attention on `(batch, length, heads, features)`, with the heads joined, and one layer's new cache."""
    if cache is not None:
        cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([key, value]), context.start, axis=2)
        key, value = cache
    count = query.shape[1] // _CHUNK_QUERIES

    def attend_chunk(index: jax.Array, query: jax.Array, mask: jax.Array) -> jax.Array:
        return nnx.dot_product_attention(
            query,
            key,
            value,
            mask=mask[:, None],
            dropout_rng=dropout_key if dropout_key is None or count <= 1 else jax.random.fold_in(dropout_key, index),
            dropout_rate=0.0 if dropout_key is None else dropout_rate,
            broadcast_dropout=False,
        )

    attended = map_chunks(attend_chunk, query, context.mask, most=count)
    return attended.reshape(*query.shape[:2], -1), cache


def embedding(rows: int, features: int, rngs: nnx.Rngs) -> nnx.Embed:
    return nnx.Embed(rows, features, embedding_init=nnx.initializers.normal(INIT_STDDEV), rngs=rngs)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
