"""Llama, Qwen2 and Qwen3 in stock Flax NNX layers. Nothing here knows about precision.

Modules carry the names that checkpoints use. The layers are one module, whose parameters are stacked along a first
axis, so that compiling takes no longer for a deep model than for a shallow one.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from .attention import Context, attend
from .decoder import ACTIVATIONS, Adapters, Decoder, Linear, ResidualBlock, embedding
from .rotary import Rotary


@dataclasses.dataclass(frozen=True)
class LlamaArchitecture:
    """Everything that decides what the weights mean."""

    vocab_size: int
    max_length: int
    features: int
    mlp_features: int
    num_heads: int
    num_key_value_heads: int
    head_features: int
    num_layers: int
    rotary: Rotary
    activation: str = "silu"
    norm_epsilon: float = 1e-6
    tied_head: bool = False
    query_key_value_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    query_key_norm: bool = False

    blocks_name: ClassVar[str] = "layers"

    @property
    def head_name(self) -> str:
        return "embed_tokens" if self.tied_head else "lm_head"

    def build(self, **options: Any) -> "Llama":
        return Llama(self, **options)

    def build_block(self, rngs: nnx.Rngs) -> "Layer":
        return Layer(self, 0.0, None, rngs)


def _norm(features: int, architecture: LlamaArchitecture, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(features, epsilon=architecture.norm_epsilon, rngs=rngs)


class Attention(nnx.Module):
    """Causal self-attention, in which groups of heads share their keys and values."""

    def __init__(self, architecture: LlamaArchitecture, dropout_rate: float, adapters: Adapters | None, rngs: nnx.Rngs):
        self.architecture, self.dropout_rate = architecture, dropout_rate
        features, head = architecture.features, architecture.head_features
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(features, heads * head, adapters, rngs, use_bias=architecture.query_key_value_bias)
            for heads in (architecture.num_heads, architecture.num_key_value_heads, architecture.num_key_value_heads)
        )
        self.o_proj = Linear(architecture.num_heads * head, features, adapters, rngs, use_bias=architecture.output_bias)
        if architecture.query_key_norm:
            self.q_norm, self.k_norm = _norm(head, architecture, rngs), _norm(head, architecture, rngs)

    def __call__(
        self, x: jax.Array, context: Context, cache: jax.Array | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        heads = (*x.shape[:-1], -1, self.architecture.head_features)
        query, key, value = (project(x).reshape(heads) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.architecture.query_key_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = (self.architecture.rotary(part, context.positions) for part in (query, key))
        attended, cache = attend(query, key, value, context, cache, dropout_key, self.dropout_rate)
        return self.o_proj(attended), cache


class GatedMLP(nnx.Module):
    def __init__(self, architecture: LlamaArchitecture, adapters: Adapters | None, rngs: nnx.Rngs):
        self.activation = architecture.activation
        linear = functools.partial(Linear, adapters=adapters, rngs=rngs, use_bias=architecture.mlp_bias)
        self.gate_proj = linear(architecture.features, architecture.mlp_features)
        self.up_proj = linear(architecture.features, architecture.mlp_features)
        self.down_proj = linear(architecture.mlp_features, architecture.features)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class Layer(ResidualBlock):
    def __init__(self, architecture: LlamaArchitecture, dropout_rate: float, adapters: Adapters | None, rngs: nnx.Rngs):
        super().__init__(dropout_rate)
        self.input_layernorm = _norm(architecture.features, architecture, rngs)
        self.self_attn = Attention(architecture, dropout_rate, adapters, rngs)
        self.post_attention_layernorm = _norm(architecture.features, architecture, rngs)
        self.mlp = GatedMLP(architecture, adapters, rngs)

    def attention_branch(self, x: jax.Array, *arguments: Any) -> tuple[jax.Array, Any]:
        return self.self_attn(self.input_layernorm(x), *arguments)

    def mlp_branch(self, x: jax.Array) -> jax.Array:
        return self.mlp(self.post_attention_layernorm(x))


class Llama(Decoder):
    """With `remat`, the backward pass recomputes each layer instead of keeping its activations."""

    def __init__(
        self,
        architecture: LlamaArchitecture,
        *,
        dropout_rate: float = 0.0,
        remat: bool = False,
        adapters: Adapters | None = None,
        rngs: nnx.Rngs,
    ):
        self.architecture, self.remat = architecture, remat
        words = architecture.vocab_size, architecture.features
        self.embed_tokens = embedding(*words, rngs)
        keys = jax.random.split(rngs.params(), architecture.num_layers)
        self.layers = nnx.vmap(lambda key: Layer(architecture, dropout_rate, adapters, nnx.Rngs(key)))(keys)
        self.norm = _norm(architecture.features, architecture, rngs)
        self.lm_head = None if architecture.tied_head else embedding(*words, rngs)

    def transform(
        self, tokens: jax.Array, context: Context, cache: jax.Array | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        graphdef, stacked = nnx.split(self.layers)
        keys = None if dropout_key is None else jax.random.split(dropout_key, self.architecture.num_layers)
        # JAX moves what all layers share out of their loop, and would hold attention's whole mask. So each has a copy.
        starts = jnp.full(self.architecture.num_layers, context.start)

        def apply_layer(x: jax.Array, own: tuple[nnx.State, Any, Any, jax.Array]) -> tuple[jax.Array, Any]:
            params, cache, key, start = own
            return nnx.merge(graphdef, params)(x, dataclasses.replace(context, start=start), cache, key)

        body = jax.checkpoint(apply_layer, prevent_cse=False) if self.remat else apply_layer
        x, cache = jax.lax.scan(body, self.embed(tokens, context), (stacked, cache, keys, starts))
        return self.final_norm(x), cache

    def embed(self, tokens: jax.Array, context: Context) -> jax.Array:
        return self.embed_tokens(tokens)

    def final_norm(self, x: jax.Array) -> jax.Array:
        return self.norm(x)

    def logits(self, hidden_states: jax.Array) -> jax.Array:
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return head.attend(hidden_states)
