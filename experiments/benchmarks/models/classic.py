"""An MLP, two convolutional networks, and a transformer whose attention is written out."""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp

from .base import Model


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
