"""Each benchmark's model and batch."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .models import CNN, GPT2, MLP, DiT, Llama, MixtureOfExperts, Model, ResNet, Transformer, ViT


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Model
    batch_shape: tuple[int, ...]
    image_shape: tuple[int, ...] = (28, 28, 1)
    cards: int = 1

    def batch(self) -> tuple[Any, jax.Array]:
        """Random inputs and targets."""
        inputs, targets = jax.random.split(jax.random.key(0))
        if vocabulary := getattr(self.model, "vocabulary", None):
            x, y = (jax.random.randint(key, self.batch_shape, 0, vocabulary) for key in (inputs, targets))
            return x, y
        images = jax.random.uniform(inputs, self.batch_shape + self.image_shape)
        labels = jax.random.randint(targets, self.batch_shape, 0, 10)
        if isinstance(self.model, DiT):
            return (images, labels), jax.random.normal(targets, images.shape)
        return images, labels


def workloads(platform: str) -> dict[str, Workload]:
    """`wide` is mostly parameters. An accelerator's sizes let every contender's state fit on an 80 GB card at once."""
    if platform == "cpu":
        return {
            "mlp": Workload(MLP(), (128,)),
            "cnn": Workload(CNN(), (128,)),
            "transformer": Workload(Transformer(), (16, 64)),
            "wide": Workload(Transformer(layers=8, width=512, heads=8), (2, 32)),
        }
    return {
        "mlp": Workload(MLP(width=8192), (8192,)),
        "cnn": Workload(CNN(), (4096,)),
        "transformer": Workload(Transformer(layers=8, width=1024, heads=8, vocabulary=32768), (16, 512)),
        "wide": Workload(Transformer(layers=2, width=4096, heads=32, vocabulary=8192), (16, 512)),
    }


def check_workloads(platform: str) -> dict[str, Workload]:
    """One Llama layer, so that every preset compiles within the check's time.

    An accelerator's large one is Llama 3 8B's. The small one's weights don't repay quantizing.
    """
    if platform == "cpu":
        return {
            "large": Workload(Llama(layers=1, width=1024, hidden=2048, vocabulary=256), (2, 128)),
            "small": Workload(Llama(layers=1, width=512, hidden=512, vocabulary=256), (2, 128)),
        }
    return {
        "large": Workload(Llama(layers=1, vocabulary=1024), (16, 512)),
        "small": Workload(Llama(layers=1, width=512, hidden=1024, vocabulary=1024), (128, 512)),
    }


# As their users have them: written in bfloat16, with cuDNN's attention.
_FUSED: Any = {"dtype": jnp.bfloat16, "attention": "cudnn"}
COMPILED_WORKLOADS = {
    "llama": Workload(Llama(), (32, 512)),
    "llama-scan": Workload(Llama(layers=8, scan_and_remat=True), (32, 512)),
    "production": Workload(Llama(**_FUSED, layers=16, scan_and_remat=True), (16, 4096), cards=8),
    "gpt": Workload(Transformer(layers=4, width=1600, heads=25, vocabulary=50304), (16, 1024)),
    "gpt2": Workload(GPT2(**_FUSED), (16, 1024)),
    "vit": Workload(ViT(**_FUSED), (128,), image_shape=(256, 256, 3)),
    "vit-192": Workload(ViT(**_FUSED, width=192), (512,), image_shape=(256, 256, 3)),
    "dit": Workload(DiT(**_FUSED), (128,), image_shape=(32, 32, 4)),
    "moe": Workload(MixtureOfExperts(**_FUSED), (8, 4096)),
    "resnet": Workload(ResNet(), (256,), image_shape=(224, 224, 3)),
    "resnet-bf16": Workload(ResNet(jnp.bfloat16), (256,), image_shape=(224, 224, 3)),
}
