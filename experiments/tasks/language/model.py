"""GPT-2 in stock Flax NNX layers. Nothing here knows about precision.

Modules carry the names that GPT-2 checkpoints use, so a layer has one name in the weights file and in a report.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from .attention import Context, attend
from .decoder import ACTIVATIONS, INIT_STDDEV, Adapters, Decoder, Linear, ResidualBlock, embedding, split_key


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything that decides what a GPT-2's weights mean."""

    vocab_size: int
    max_length: int
    features: int
    mlp_features: int
    num_heads: int
    num_layers: int
    activation: str = "gelu_new"
    norm_epsilon: float = 1e-5
    tied_head: bool = True

    blocks_name: ClassVar[str] = "h"

    @property
    def num_key_value_heads(self) -> int:
        return self.num_heads

    @property
    def head_features(self) -> int:
        return self.features // self.num_heads

    @property
    def head_name(self) -> str:
        return "wte" if self.tied_head else "lm_head"

    def build(self, **options: Any) -> "GPT2":
        return GPT2(self, **options)

    def build_block(self, rngs: nnx.Rngs) -> "Block":
        return Block(self, 0.0, None, rngs)


def _linear(
    in_features: int, out_features: int, adapters: Adapters | None, rngs: nnx.Rngs, stddev: float = INIT_STDDEV
) -> Linear:
    return Linear(in_features, out_features, adapters, rngs, kernel_init=nnx.initializers.normal(stddev))


def _residual_projection(
    in_features: int, architecture: Architecture, adapters: Adapters | None, rngs: nnx.Rngs
) -> Linear:
    # Every block adds two branches to the residual stream; this keeps its initial variance independent of depth.
    stddev = INIT_STDDEV / (2 * architecture.num_layers) ** 0.5
    return _linear(in_features, architecture.features, adapters, rngs, stddev)


def _norm(architecture: Architecture, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(architecture.features, epsilon=architecture.norm_epsilon, rngs=rngs)


class Attention(nnx.Module):
    """Causal self-attention, with one projection for queries, keys and values."""

    def __init__(self, architecture: Architecture, dropout_rate: float, adapters: Adapters | None, rngs: nnx.Rngs):
        self.num_heads = architecture.num_heads
        self.dropout_rate = dropout_rate
        self.c_attn = _linear(architecture.features, 3 * architecture.features, adapters, rngs)
        self.c_proj = _residual_projection(architecture.features, architecture, adapters, rngs)

    def __call__(
        self, x: jax.Array, context: Context, cache: jax.Array | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        query, key, value = (
            part.reshape(*x.shape[:-1], self.num_heads, -1) for part in jnp.split(self.c_attn(x), 3, axis=-1)
        )
        attended, cache = attend(query, key, value, context, cache, dropout_key, self.dropout_rate)
        return self.c_proj(attended), cache


class MLP(nnx.Module):
    def __init__(self, architecture: Architecture, adapters: Adapters | None, rngs: nnx.Rngs):
        self.activation = architecture.activation
        self.c_fc = _linear(architecture.features, architecture.mlp_features, adapters, rngs)
        self.c_proj = _residual_projection(architecture.mlp_features, architecture, adapters, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(ACTIVATIONS[self.activation](self.c_fc(x)))


class Block(ResidualBlock):
    def __init__(self, architecture: Architecture, dropout_rate: float, adapters: Adapters | None, rngs: nnx.Rngs):
        super().__init__(dropout_rate)
        self.ln_1 = _norm(architecture, rngs)
        self.attn = Attention(architecture, dropout_rate, adapters, rngs)
        self.ln_2 = _norm(architecture, rngs)
        self.mlp = MLP(architecture, adapters, rngs)

    def attention_branch(self, x: jax.Array, *arguments: Any) -> tuple[jax.Array, Any]:
        return self.attn(self.ln_1(x), *arguments)

    def mlp_branch(self, x: jax.Array) -> jax.Array:
        return self.mlp(self.ln_2(x))


class GPT2(Decoder):
    """With `remat`, the backward pass recomputes each block instead of keeping its activations."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        dropout_rate: float = 0.0,
        remat: bool = False,
        adapters: Adapters | None = None,
        rngs: nnx.Rngs,
    ):
        self.architecture, self.remat = architecture, remat
        words = architecture.vocab_size, architecture.features
        self.wte = embedding(*words, rngs)
        self.wpe = embedding(architecture.max_length, architecture.features, rngs)
        self.h = nnx.List([Block(architecture, dropout_rate, adapters, rngs) for _ in range(architecture.num_layers)])
        self.ln_f = _norm(architecture, rngs)
        self.lm_head = None if architecture.tied_head else embedding(*words, rngs)
        self.dropout = nnx.Dropout(dropout_rate)

    def transform(
        self, tokens: jax.Array, context: Context, cache: jax.Array | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        embedding_key, *block_keys = split_key(dropout_key, 1 + len(self.h))
        x = self.dropout(self.embed(tokens, context), deterministic=dropout_key is None, rngs=embedding_key)
        apply_block = nnx.remat(Block.__call__) if self.remat else Block.__call__
        caches: list[Any] = [None] * len(self.h) if cache is None else list(cache)
        for index, (block, key) in enumerate(zip(self.h, block_keys, strict=True)):
            x, caches[index] = apply_block(block, x, context, caches[index], key)
        return self.final_norm(x), None if cache is None else jnp.stack(caches)

    def embed(self, tokens: jax.Array, context: Context) -> jax.Array:
        return self.wte(tokens) + self.wpe(context.positions)

    def final_norm(self, x: jax.Array) -> jax.Array:
        return self.ln_f(x)

    def logits(self, hidden_states: jax.Array) -> jax.Array:
        head = self.wte if self.lm_head is None else self.lm_head
        return head.attend(hidden_states)
