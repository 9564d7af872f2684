"""An H100 that XLA can compile for, though it isn't there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.experimental import topologies

# An H100 SXM5 under CUDA 13, in the fields of XLA's GpuTargetConfigProto.
_CARD = {
    "platform_name": '"CUDA"',
    "device_description_str": '"NVIDIA H100 80GB HBM3"',
    "dnn_version_info": {"major": 9, "minor": 10},
    "gpu_device_info": {
        "cuda_compute_capability": {"major": 9, "feature_extension": "ACCELERATED_FEATURES"},
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "device_memory_size": 84_942_979_072,
        "memory_bandwidth": 3_352_320_000_000,
        "l2_cache_size": 50 << 20,
        "shared_memory_per_core": 228 << 10,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": 227 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        **{f"registers_per_{unit}_limit": 1 << 16 for unit in ("core", "block")},
        **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
        **{f"block_dim_limit_{axis}": (1 << n) - 1 for axis, n in zip("xyz", (31, 16, 16), strict=True)},
        **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
        "dnn_version": '"9.10.0"',
    },
}
# Tuning would run kernels. With cuBLAS for every matmul, each one's types and sizes can be read off the program.
_OPTIONS: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def _text_proto(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{k} {{ {_text_proto(v)} }}" if isinstance(v, dict) else f"{k}: {v}" for k, v in fields.items())


def absent_h100() -> Any:
    jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin looks for a card, and gives up
    try:
        return topologies.get_topology_desc("h100", "cuda", target_config=_text_proto(_CARD), topology="1x1x1").devices[
            0
        ]
    except RuntimeError as error:
        raise RuntimeError(
            "Compiling for an H100 needs JAX's CUDA plugin, though no GPU. On Linux, with Python 3.12 or newer: "
            f"pip install '.[h100]' ({error})"
        ) from error


def compile_step(device: Any, step: Callable[..., Any], state: Any, batch: Any) -> Any:
    """Only the arguments' shapes are read, so the step may be far larger than this machine's memory."""
    sharding = jax.sharding.Mesh([device], "card")
    placed = jax.NamedSharding(sharding, jax.P())
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), (state, batch))
    return jax.jit(step, donate_argnums=0).lower(*arguments).compile(_OPTIONS)
