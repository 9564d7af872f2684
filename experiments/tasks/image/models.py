"""The built-in classifiers. Nothing in them depends on the precision."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax

import scaled_training as st

# The learning rate never decays, so statistics with a longer memory would lag behind the weights at an evaluation.
_BATCH_NORM_MOMENTUM = 0.5


class CNN(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (32, 64):
            x = nn.relu(st.nn.Conv(features, kernel_size=(3, 3))(x))
            x = nn.avg_pool(x, window_shape=(2, 2), strides=(2, 2))
        x = nn.relu(st.nn.Dense(256)(x.reshape(x.shape[0], -1)))
        return st.nn.Dense(self.num_classes)(x)


class MLP(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        for features in (512, 512):
            x = nn.relu(st.nn.Dense(features)(x))
        return st.nn.Dense(self.num_classes)(x)


class ResidualBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv = functools.partial(st.nn.Conv, self.features, use_bias=False, kernel_init=nn.initializers.he_normal())
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=_BATCH_NORM_MOMENTUM)
        y = nn.relu(norm()(conv(kernel_size=(3, 3), strides=self.stride)(x)))
        y = norm()(conv(kernel_size=(3, 3))(y))
        if y.shape != x.shape:
            x = norm()(conv(kernel_size=(1, 1), strides=self.stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Each stage after the first halves the height and the width, and doubles the features."""

    num_classes: int
    features: int = 16
    blocks: Sequence[int] = (2, 2, 2)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        is_large = min(x.shape[1:3]) > 64
        side, stride = (7, 2) if is_large else (3, 1)
        x = st.nn.Conv(self.features, kernel_size=(side, side), strides=stride, use_bias=False)(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=_BATCH_NORM_MOMENTUM)(x))
        if is_large:
            x = nn.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding="SAME")
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                x = ResidualBlock(self.features << stage, stride=2 if stage and not block else 1)(x, train)
        return st.nn.Dense(self.num_classes)(x.mean(axis=(1, 2)))


MODELS = {"cnn": CNN, "mlp": MLP, "resnet": ResNet}
