"""What GPT-2 and Llama share: their interface, their blocks' shape, and adapters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from .attention import Context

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
        self, tokens: jax.Array, dropout_key: jax.Array | None = None, context: Context | None = None
    ) -> jax.Array:
        """Without a `context`, each row is one text."""
        length = tokens.shape[-1]
        if length > self.architecture.max_length:
            raise ValueError(f"Got {length} tokens, but the model has {self.architecture.max_length} positions.")
        context = context or Context(jnp.arange(length)[None])
        return self.transform(tokens, context, None, dropout_key)[0]

    def empty_cache(self, capacity: int) -> jax.Array:
        shape = self.architecture
        return jnp.zeros((shape.num_layers, 2, 1, capacity, shape.num_key_value_heads, shape.head_features))

    def extend(self, tokens: jax.Array, cache: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The hidden states of tokens that follow the first `start` in the cache, and the cache with them in it."""
        positions = start + jnp.arange(tokens.shape[-1])[None]
        return self.transform(tokens, Context(positions, start=start), cache, None)

    def transform(
        self, tokens: jax.Array, context: Context, cache: jax.Array | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """The last hidden states, and the new cache: `embed`, then every block, then `final_norm`."""
        raise NotImplementedError

    def embed(self, tokens: jax.Array, context: Context) -> jax.Array:
        raise NotImplementedError

    def final_norm(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def logits(self, hidden_states: jax.Array) -> jax.Array:
        raise NotImplementedError


def embedding(rows: int, features: int, rngs: nnx.Rngs) -> nnx.Embed:
    return nnx.Embed(rows, features, embedding_init=nnx.initializers.normal(INIT_STDDEV), rngs=rngs)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
