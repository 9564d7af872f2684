"""Scale-aware NNX layers, and a train state and optimizer that keep an NNX model in low precision."""

from .layers import BatchNorm, Conv, Embed, LayerNorm, Linear, LinearGeneral, MultiHeadAttention, RMSNorm
from .training import Optimizer, TrainState

__all__ = [
    "BatchNorm",
    "Conv",
    "Embed",
    "LayerNorm",
    "Linear",
    "LinearGeneral",
    "MultiHeadAttention",
    "Optimizer",
    "RMSNorm",
    "TrainState",
]
