"""Writes trained parameters in the layouts that transformers, vLLM and PEFT read."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

import scaled_training as st

from ....errors import UserError
from ....workdir.files import write_json
from ..decoder import Adapters
from .folder import SHARD_INDEX_FILE, WEIGHTS_FILE
from .weights import HEAD, Weights, is_stacked, keys_of

SHARD_BYTES = 5 * 10**9  # A shard is held in memory while it is written.
_E4M3_MAX = 448.0

_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _E4M3 | {"strategy": "channel", "dynamic": False},
            "input_activations": _E4M3 | {"strategy": "token", "dynamic": True},
        }
    },
    "ignore": ["lm_head"],
}

Tensors = Iterator[tuple[str, np.ndarray]]


def write_model(weights: Weights, params: nnx.State, adapters: Adapters | None, format: str, folder: Path) -> None:
    """Writes plain or scaled `params` under the names that they were loaded from."""
    values = _merged(weights, params, adapters) if adapters else _trained(weights, params)
    _write_shards(_encoded(weights, values, format), folder)


def write_adapter(weights: Weights, params: nnx.State, adapters: Adapters, base: str, folder: Path) -> None:
    factors = _factors(params)
    tensors = {
        f"base_model.model.{weights.layout.prefix}{key.removesuffix('weight')}lora_{letter}.weight": factor.T
        for key, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    _save(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapters.rank,
        "lora_alpha": int(adapters.alpha) if float(adapters.alpha).is_integer() else adapters.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({key.split(".")[-2] for key in factors}),
        "fan_in_fan_out": not weights.layout.kernels_transposed,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)


def frozen_part(params: nnx.State) -> nnx.State:
    return nnx.filter_state(params, nnx.Not(nnx.LoRAParam))


def has_its_own_base(params: nnx.State) -> bool:
    """Whether a LoRA run froze weights in under 8 bits. That is another model, and the adapters were fitted to it."""
    values = [variable.get_value() for _, variable in nnx.to_flat_state(frozen_part(params))]
    return any(isinstance(value, st.ScaledArray) and value.format.bits < 8 for value in values)


def quantize(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """E4M3 data, and a scale for each row. The scale is rounded first, as readers may hold it in bfloat16."""
    largest = np.abs(weight).max(axis=1, keepdims=True)
    scale = np.where(largest > 1e-30, largest / _E4M3_MAX, 1).astype(jnp.bfloat16)
    return (weight / scale.astype(np.float32)).clip(-_E4M3_MAX, _E4M3_MAX).astype(jnp.float8_e4m3fn), scale


def _trained(weights: Weights, params: nnx.State) -> Tensors:
    for path, variable in nnx.to_flat_state(params):
        for key, tensor in _by_key(path, variable.get_value()):
            yield key, tensor.T if weights.is_transposed(path) else tensor


def _merged(weights: Weights, params: nnx.State, adapters: Adapters) -> Tensors:
    """The adapters go into the original weights, as PEFT would put them, unless they only fit the run's own copy."""
    factors, base = _factors(params), frozen_part(params)
    for key, tensor in _trained(weights, base) if has_its_own_base(params) else _original(weights, base):
        if key in factors:
            change = adapters.multiplier * np.matmul(*factors[key])
            tensor = tensor + (change.T if weights.layout.kernels_transposed else change)
        yield key, tensor


def _original(weights: Weights, params: nnx.State) -> Tensors:
    for path, variable in nnx.to_flat_state(params):
        for key in keys_of(path, variable.get_value().shape):
            yield key, weights.read(key).astype(np.float32)


def _factors(params: nnx.State) -> dict[str, list[np.ndarray]]:
    """`lora_a` and `lora_b`, by the key of the kernel that they change."""
    factors: dict[str, list[np.ndarray]] = {}
    for (*modules, _, _), variable in sorted(nnx.to_flat_state(nnx.filter_state(params, nnx.LoRAParam))):
        for key, factor in _by_key((*modules, "kernel"), variable.get_value()):
            factors.setdefault(key, []).append(factor)
    return factors


def _by_key(path: tuple[Any, ...], value: Any) -> Tensors:
    """A parameter's float32 values, one layer at a time."""
    for layer, key in enumerate(keys_of(path, value.shape)):
        yield key, np.asarray(_dequantized_layer(value, layer) if is_stacked(path) else _dequantized(value))


_dequantized = jax.jit(st.asarray)
_dequantized_layer: Callable[[Any, int], jax.Array] = jax.jit(lambda value, layer: st.asarray(value)[layer])


def _encoded(weights: Weights, values: Tensors, format: str) -> Tensors:
    """The tensors of the new file, by their names there."""
    embedding, dtype = weights.layout.embedding, np.float32 if format == "float32" else jnp.bfloat16
    remaining = dict(weights.stored)
    tied = None
    for key, tensor in values:
        tied = tensor if key == embedding and HEAD in remaining else tied
        # The original may hold a tied embedding as the head alone, where vLLM would not look for it.
        name = remaining.pop(key).name if key in remaining else weights.layout.prefix + key
        if format == "fp8" and tensor.ndim == 2 and key not in (embedding, HEAD):
            yield from zip((name, f"{name}_scale"), quantize(tensor), strict=True)
        else:
            yield name, tensor.astype(dtype, copy=False)
    for key, stored in remaining.items():
        tensor = tied if key == HEAD and tied is not None else weights.read(key)
        yield stored.name, tensor.astype(dtype) if jnp.issubdtype(tensor.dtype, jnp.floating) else tensor


def _write_shards(tensors: Tensors, folder: Path) -> None:
    """Writes one file, or several with an index, into a folder that has no weights."""
    held, total = list[list[str]](), 0
    for shard in _shards(tensors):
        _save(shard, folder / f".shard-{len(held)}")
        held.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    files: dict[str, str] = {}
    for index, keys in enumerate(held):
        name = f"model-{index + 1:05}-of-{len(held):05}.safetensors" if len(held) > 1 else WEIGHTS_FILE
        (folder / f".shard-{index}").rename(folder / name)
        files |= dict.fromkeys(keys, name)
    if len(held) > 1:
        write_json(folder / SHARD_INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})


def _shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard, size = dict[str, np.ndarray](), 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = np.asarray(tensor, order="C"), size + tensor.nbytes
    yield shard


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UserError(f"Can't write the weights in {path.parent}: {error}. Make room and run again.") from error
    with contextlib.suppress(OSError):  # A mounted bucket has no modes.
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes a file that only its owner can read.
