"""Each benchmark's model and batch."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from .models import CNN, MLP, Llama, Model, ResNet, Transformer


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Model
    batch_shape: tuple[int, ...]
    image_shape: tuple[int, ...] = (28, 28, 1)
    cards: int = 1

    def batch(self) -> tuple[jax.Array, jax.Array]:
        """Random inputs and labels."""
        inputs, labels = jax.random.split(jax.random.key(0))
        if isinstance(self.model, Transformer | Llama):
            x, y = (jax.random.randint(key, self.batch_shape, 0, self.model.vocabulary) for key in (inputs, labels))
            return x, y
        images = jax.random.uniform(inputs, self.batch_shape + self.image_shape)
        return images, jax.random.randint(labels, self.batch_shape, 0, 10)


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


def check_workload(platform: str) -> Workload:
    """One Llama layer, so that every preset compiles within the check's time. An accelerator's is Llama 3 8B's."""
    if platform == "cpu":
        return Workload(Llama(layers=1, width=512, hidden=1024, vocabulary=256), (4, 128))
    return Workload(Llama(layers=1, vocabulary=1024), (16, 512))


COMPILED_WORKLOADS = {
    "llama": Workload(Llama(), (32, 512)),
    "llama-scan": Workload(Llama(layers=8, scan_and_remat=True), (32, 512)),
    "production": Workload(Llama(jnp.bfloat16, layers=16, attention="cudnn", scan_and_remat=True), (16, 4096), cards=8),
    "gpt": Workload(Transformer(layers=4, width=1600, heads=25, vocabulary=50304), (16, 1024)),
    "resnet": Workload(ResNet(), (256,), image_shape=(224, 224, 3)),
}
