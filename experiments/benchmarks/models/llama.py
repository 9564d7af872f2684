"""A Llama."""

from __future__ import annotations

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from .base import CARDS_AXIS, Model


class LlamaLayer(Model):
    """Rotary grouped-query attention, and a gated MLP. Its signature is that of a scan's body."""

    hidden: int = 14336
    attention: Any = None
    head_width: int = 128
    heads_per_group: int = 4

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        width, normed = x.shape[-1], nn.RMSNorm(dtype=self.dtype)(self.split(x))
        query, key, value = (
            self.linear(width // share, normed).reshape(*x.shape[:2], -1, self.head_width)
            for share in (1, self.heads_per_group, self.heads_per_group)
        )
        x += self.linear(width, self.attend(_rotary(query), _rotary(key), value).reshape(x.shape))
        normed = nn.RMSNorm(dtype=self.dtype)(x)
        gate, up = (self.linear(self.hidden, normed) for _ in range(2))
        return x + self.linear(width, nn.silu(gate) * up), None

    @nn.nowrap
    def linear(self, features: int, x: jax.Array) -> jax.Array:
        return self.split(self.dense(features, use_bias=False)(x))

    @nn.nowrap
    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        attention: Any = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=self.attention)
        if self.mesh is not None:
            spec = jax.P(CARDS_AXIS)
            attention = jax.shard_map(attention, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False)
        return attention(query, key, value)


def _rotary(x: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = jnp.logspace(0, -4, first.shape[-1], endpoint=False)
    angles = jnp.outer(jnp.arange(x.shape[1]), frequencies)[:, None]
    turned = first * jnp.cos(angles) - second * jnp.sin(angles), first * jnp.sin(angles) + second * jnp.cos(angles)
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class Llama(Model):
    """Llama 3 8B's layers, but fewer. Flax's FP8 leaves the head alone, as we do."""

    layers: int = 4
    width: int = 4096
    hidden: int = 14336
    vocabulary: int = 32000
    attention: Any = None  # "cudnn" is fused, and needs a 16-bit `dtype`
    scan_and_remat: bool = False

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)(ids)
        options = self.dtype, self.dot_general_cls, self.mesh, self.hidden, self.attention
        x = self.stack(LlamaLayer, self.layers, self.scan_and_remat, options, x)
        head = nn.Dense(self.vocabulary, use_bias=False, dtype=self.dtype)
        return self.split(head(nn.RMSNorm(dtype=self.dtype)(x)))
