"""Cards that XLA can compile for, though they aren't there."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.experimental import topologies

from ..models import CARDS_AXIS
from .roofline import Rates

# Tuning would run kernels. Every other flag has its default, so the program is the one that a user gets.
_OPTIONS: Any = {"xla_gpu_autotune_level": 0}
# A card's share of q, k and v is small enough for XLA to merge their matmuls, into one that Triton can't tile. A real
# card then falls back on cuBLAS, which an absent one can't.
_SHARDED_OPTIONS: Any = {**_OPTIONS, "xla_gpu_dot_merger_threshold_mb": 0}
_LEAST_SHARDED_ROWS = 1024  # a weight has at least these, and a stack of vectors fewer


@dataclasses.dataclass(frozen=True)
class Card:
    """A card's data sheet, and the rates that large kernels reach on it."""

    name: str
    kind: str
    capability: tuple[int, int]
    cores: int
    units_per_core: int
    gigahertz: float
    peak_bandwidth: int
    l2_megabytes: int
    shared_kilobytes: int
    rates: Rates

    def target(self) -> dict[str, Any]:
        """The card under CUDA 13, in the fields of XLA's GpuTargetConfigProto."""
        major, minor = self.capability
        extension = {"feature_extension": "ACCELERATED_FEATURES"} if major >= 9 else {}
        return {
            "platform_name": '"CUDA"',
            "device_description_str": f'"{self.kind}"',
            "dnn_version_info": {"major": 9, "minor": 10},
            "gpu_device_info": {
                "cuda_compute_capability": {"major": major, "minor": minor, **extension},
                "core_count": self.cores,
                "fpus_per_core": self.units_per_core,
                "clock_rate_ghz": self.gigahertz,
                "device_memory_size": 84_942_979_072,
                "memory_bandwidth": self.peak_bandwidth,
                "l2_cache_size": self.l2_megabytes << 20,
                "shared_memory_per_core": self.shared_kilobytes << 10,
                "shared_memory_per_block": 48 << 10,
                "shared_memory_per_block_optin": (self.shared_kilobytes - 1) << 10,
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


# Both cards get the same shares of their peaks. A float32 matmul runs as TF32.
H100 = Card(
    name="H100",
    kind="NVIDIA H100 80GB HBM3",
    capability=(9, 0),
    cores=132,
    units_per_core=128,
    gigahertz=1.98,
    peak_bandwidth=3_352_320_000_000,
    l2_megabytes=50,
    shared_kilobytes=228,
    rates=Rates(3e12, {"f8": 1400e12, "s8": 1400e12, "f16": 750e12, "bf16": 750e12, "f32": 375e12}),
)
A100 = Card(
    name="A100",
    kind="NVIDIA A100-SXM4-80GB",
    capability=(8, 0),
    cores=108,
    units_per_core=64,
    gigahertz=1.41,
    peak_bandwidth=2_039_040_000_000,
    l2_megabytes=40,
    shared_kilobytes=164,
    # It has no FP8 unit. Where Triton takes such operands, it widens them in the kernel.
    rates=Rates(1.8e12, {"f8": 236e12, "s8": 440e12, "f16": 236e12, "bf16": 236e12, "f32": 118e12}),
)
CARDS = (H100, A100)


def _text_proto(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{k} {{ {_text_proto(v)} }}" if isinstance(v, dict) else f"{k}: {v}" for k, v in fields.items())


def absent_mesh(card: Card, count: int = 1) -> jax.sharding.Mesh:
    jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin looks for a card, and gives up
    try:
        topology = topologies.get_topology_desc(
            card.name, "cuda", target_config=_text_proto(card.target()), topology=f"1x1x{count}"
        )
    except RuntimeError as error:
        raise RuntimeError(
            f"Compiling for an {card.name} needs JAX's CUDA plugin, though no GPU. On Linux, with Python 3.12 or "
            f"newer: pip install '.[h100]' ({error})"
        ) from error
    return jax.sharding.Mesh(topology.devices, CARDS_AXIS)


def compile_step(mesh: jax.sharding.Mesh, step: Callable[..., Any], state: Any, batch: Any) -> Any:
    """On several cards, the batch is split among them, and so are the rows of each weight and moment: FSDP.

    Only the arguments' shapes are read, so the step may be far larger than this machine's memory.
    """

    def split(x: Any, axis: int | None) -> jax.ShapeDtypeStruct:
        spec = jax.P() if axis is None or mesh.size == 1 else jax.P(*[None] * axis, CARDS_AXIS)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    def by_rows(x: Any) -> jax.ShapeDtypeStruct:
        is_weight = x.ndim >= 2 and x.shape[-2] >= _LEAST_SHARDED_ROWS
        return split(x, x.ndim - 2 if is_weight else None)

    state, batch = jax.tree.map(by_rows, state), jax.tree.map(lambda x: split(x, 0), batch)
    kept = jax.tree.map(lambda x: x.sharding, state)
    lowered = jax.jit(step, donate_argnums=0, out_shardings=(kept, None)).lower(state, batch)
    return lowered.compile(_OPTIONS if mesh.size == 1 else _SHARDED_OPTIONS)
