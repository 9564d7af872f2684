"""The benchmark's models, in stock Flax. Peers need `dtype` and `dot_general_cls` passed down; we need neither."""

from __future__ import annotations

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

CARDS_AXIS = "cards"


class Model(nn.Module):
    dtype: Any = None
    dot_general_cls: Any = None
    mesh: jax.sharding.Mesh | None = None

    @nn.nowrap
    def split(self, x: jax.Array) -> jax.Array:
        """On a mesh, each card keeps to its own examples, so that it is the weights that travel."""
        if self.mesh is None:
            return x
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(self.mesh, jax.P(CARDS_AXIS)))

    @nn.nowrap
    def dense(self, features: int, use_bias: bool = True) -> nn.Dense:
        return nn.Dense(features, use_bias, dtype=self.dtype, dot_general_cls=self.dot_general_cls)


class MLP(Model):
    width: int = 512

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(self.dense(self.width)(x))
        return self.dense(10)(x)


class CNN(Model):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (32, 64):
            x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3), dtype=self.dtype)(x)), (2, 2), strides=(2, 2))
        return self.dense(10)(nn.relu(self.dense(256)(x.reshape(len(x), -1))))


class Transformer(Model):
    layers: int = 4
    width: int = 128
    heads: int = 4
    vocabulary: int = 256

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        length = ids.shape[1]
        x = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)(ids)
        x += nn.Embed(length, self.width, dtype=self.dtype)(jnp.arange(length))
        mask = nn.make_causal_mask(ids)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype)(self.norm(x), mask=mask)
            hidden = nn.gelu(self.dense(4 * self.width)(self.norm(x)))
            x += self.dense(self.width)(hidden)
        return self.dense(self.vocabulary)(self.norm(x))

    @nn.nowrap
    def norm(self, x: jax.Array) -> jax.Array:
        return nn.LayerNorm(dtype=self.dtype)(x)


class ResNet(Model):
    """ResNet-50, with group normalization so that the parameters are all its state."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(self.normalized_conv(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = nn.relu(self.normalized_conv(x, width, 1))
                y = nn.relu(self.normalized_conv(y, width, 3, stride))
                shortcut = x if block else self.normalized_conv(x, 4 * width, 1, stride)
                x = nn.relu(shortcut + self.normalized_conv(y, 4 * width, 1))
        return self.dense(1000)(x.mean((1, 2)))

    @nn.nowrap
    def normalized_conv(self, x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
        return nn.GroupNorm(dtype=self.dtype)(
            nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
        )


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
        if self.scan_and_remat:
            stacked: Any = {"params": 0, nn.fp8_ops.OVERWRITE_WITH_GRADIENT: 0}
            layer = nn.remat(LlamaLayer, prevent_cse=False)
            layers = nn.scan(layer, variable_axes=stacked, split_rngs={"params": True}, length=self.layers)
            x, _ = layers(*options)(x, None)
        else:
            for _ in range(self.layers):
                x, _ = LlamaLayer(*options)(x)
        head = nn.Dense(self.vocabulary, use_bias=False, dtype=self.dtype)
        return self.split(head(nn.RMSNorm(dtype=self.dtype)(x)))
