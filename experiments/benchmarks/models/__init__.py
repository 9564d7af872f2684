"""The benchmark's models, in stock Flax. Peers need `dtype` and `dot_general_cls` passed down; we need neither."""

from .base import CARDS_AXIS, Model
from .classic import CNN, MLP, ResNet, Transformer
from .fused import GPT2, DiT, MixtureOfExperts, ViT
from .llama import Llama

__all__ = [
    "CARDS_AXIS",
    "CNN",
    "GPT2",
    "MLP",
    "DiT",
    "Llama",
    "MixtureOfExperts",
    "Model",
    "ResNet",
    "Transformer",
    "ViT",
]
