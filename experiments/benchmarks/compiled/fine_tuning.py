"""The memory of the driver's own `finetune_llama` step, on a model of Llama 3 8B's shape."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from ...config.loading import load_config
from ...tasks.language import rotary
from ...tasks.language.decoder import Decoder
from ...tasks.language.llama import LlamaArchitecture
from ...tasks.language.task import LanguageTask
from ...tasks.task import Aux, Batch, PyTree, Task
from ...training.devices import Devices
from ...training.state import abstract_state
from ...training.steps import Steps
from ..contenders import MIXED_PRECISION
from .cards import compile_step

ARCHITECTURE = LlamaArchitecture(
    vocab_size=128256,
    max_length=8192,
    features=4096,
    mlp_features=14336,
    num_heads=32,
    num_key_value_heads=8,
    head_features=128,
    num_layers=32,
    rotary=rotary.plain(128, 500000.0),
    norm_epsilon=1e-5,
)
BATCH_SIZE, SEQUENCE_LENGTH = 4, 2048
DESCRIPTION = f"Llama 3 8B at {BATCH_SIZE} x {SEQUENCE_LENGTH:,} tokens, with remat"


class _ShapesOnly(LanguageTask):
    """It has neither weights nor data."""

    def __init__(self, config: ConfigDict) -> None:
        Task.__init__(self, config)
        self._set_model(ARCHITECTURE, config.lora_rank)

    def init_lazily(self, key: jax.Array) -> tuple[PyTree, None]:
        return self.abstract_params, None


class _MixedPrecision(_ShapesOnly):
    """Plain JAX, computing in bfloat16. What is trained is held in float32, and a frozen base in bfloat16."""

    def init_lazily(self, key: jax.Array) -> tuple[PyTree, None]:
        adapters, base = nnx.split_state(self.abstract_params, nnx.LoRAParam, ...)
        if self.adapters:
            base = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.bfloat16), base)
        return nnx.merge_state(adapters, base), None

    def _model(self, key: jax.Array) -> Decoder:
        model = super()._model(key)
        model.set_attributes(nnx.Embed, dtype=jnp.bfloat16)  # The other layers follow their inputs and weights.
        return model

    def loss(self, params: PyTree, variables: None, batch: Batch, key: jax.Array) -> tuple[jax.Array, Aux]:
        return super().loss(jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params), variables, batch, key)


def compiled_step(mesh: jax.sharding.Mesh, contender: str, lora_rank: int) -> Any:
    sizes = {"batch_size": BATCH_SIZE, "sequence_length": SEQUENCE_LENGTH, "lora_rank": lora_rank}
    is_plain = contender == MIXED_PRECISION
    config = load_config("finetune_llama", policy="none" if is_plain else contender, remat=True, **sizes)
    task, devices = (_MixedPrecision if is_plain else _ShapesOnly)(config), Devices(config, jax.devices()[:1])
    batch = {"tokens": jax.ShapeDtypeStruct((1, BATCH_SIZE, SEQUENCE_LENGTH + 1), jnp.int32)}
    return compile_step(mesh, Steps(task, devices).train_step, abstract_state(task, devices), batch)


def memory(mesh: jax.sharding.Mesh, contender: str, lora_rank: int) -> dict[str, Any]:
    sizes = compiled_step(mesh, contender, lora_rank).memory_analysis()
    state = sizes.argument_size_in_bytes
    # A result that doesn't reuse its argument's memory counts as a temporary.
    temporaries = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    gigabytes = {"state_gb": state, "temporaries_gb": temporaries, "total_gb": state + temporaries}
    return {"contender": contender} | {name: size / 1e9 for name, size in gigabytes.items()}
