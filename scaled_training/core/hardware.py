"""The table of chips. It serves `Policy.auto`, the choice of kernels, and the benchmark's device check."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from .formats import Format

_FP8, _FNUZ, _INT8 = ("e4m3", "e5m2"), ("e4m3fnuz", "e5m2fnuz"), ("int8", "int8")


@dataclasses.dataclass(frozen=True)
class Chip:
    """A family of devices.

    Attributes:
      pattern: found in the `device_kind` of each of them.
      units: the types of 8 bits that it multiplies in hardware.
      fastest: the types for values and for gradients, if it multiplies those faster than bfloat16.
      break_even: the least `inputs * outputs / (inputs + outputs)` of a weight that repays quantizing. For each token,
        a matmul's work grows as the numerator, and the passes around it as the denominator.
      capability: an NVIDIA family's least compute capability.
      has_ragged_fp8: whether `ragged_dot` has an FP8 kernel that sums in float32.
      has_block_scales: whether it multiplies operands in blocks.
    """

    name: str
    platform: str
    pattern: str
    units: tuple[str, ...] = ()
    fastest: tuple[str, str] | None = None
    break_even: int = 0
    capability: float = 0.0
    has_ragged_fp8: bool = True
    has_block_scales: bool = False

    def multiplies(self, format: Format) -> bool:
        """Whether it has a unit for operands of this format, of 8 bits or fewer."""
        if format.block:
            return self.has_block_scales and (format.grid.name in self.units or format.bits == 4)
        return format.grid.name in self.units

    def has_kernel(self, format: Format, is_ragged: bool) -> bool:
        return self.multiplies(format) and (self.has_ragged_fp8 or not (is_ragged and format.grid.is_float))


def _nvidia(name: str, capability: float, pattern: str, **facts: Any) -> Chip:
    return Chip(name, "cuda", pattern, capability=capability, **facts)


# The break-even sizes of Hopper and Ampere are from the benchmark's modelled times. The others are not tuned: each is
# Hopper's or Ampere's, by whether the chip is fastest in FP8 or in INT8.
_FP8_CHIP: Any = {"fastest": _FP8, "break_even": 600}
_INT8_CHIP: Any = {"fastest": _INT8, "break_even": 1024}

# The first pattern that matches wins. The TPUs' units are those of JAX's `tpu_info.py`.
CHIPS = (
    _nvidia(
        "Blackwell",
        10.0,
        r"\b(G?B[123]00|GB10|RTX 50[5-9]0D?|RTX PRO|Thor)\b",
        units=_FP8 + _INT8,
        has_block_scales=True,
        **_FP8_CHIP,
    ),
    _nvidia("Hopper", 9.0, r"\b(G?H[128]00|H20)", units=_FP8 + _INT8, has_ragged_fp8=False, **_FP8_CHIP),
    _nvidia("Ada", 8.9, r"\b(L4|L20|L40S?|RTX 40[5-9]0D?)\b", units=_FP8 + _INT8, has_ragged_fp8=False, **_FP8_CHIP),
    _nvidia("Ampere", 8.0, r"\b(A[18]00|A10G?|A16|A2|A[34]0|RTX A\d+|RTX 30[5-9]0|Orin)\b", units=_INT8, **_INT8_CHIP),
    _nvidia("Turing", 7.5, r"\b(T4G?|Quadro RTX|TITAN RTX|RTX 20[6-8]0)\b", units=_INT8, **_INT8_CHIP),
    Chip("MI350", "rocm", r"\b(MI35\d|gfx950)", _FP8 + _INT8, **_FP8_CHIP),
    Chip("MI300", "rocm", r"\b(MI3[02]\d|gfx942)", _FNUZ + _INT8, **_FP8_CHIP | {"fastest": _FNUZ}),
    Chip("MI200", "rocm", r"\b(MI2\d\d|gfx90a)", _INT8),
    Chip("TPU 8t", "tpu", r"TPU ?v?8t", _FP8 + _INT8, **_FP8_CHIP),
    Chip("TPU 8i", "tpu", r"TPU ?v?8i", _FP8, **_FP8_CHIP),
    Chip("TPU 7", "tpu", r"TPU ?v?7", _FP8, **_FP8_CHIP),
    Chip("TPU v6", "tpu", r"TPU v6", _INT8, **_INT8_CHIP),  # its FP8 types are not ours, and no faster than bfloat16
    Chip("TPU v5", "tpu", r"TPU v5", _INT8, **_INT8_CHIP),
    Chip("TPU v4", "tpu", r"TPU v[234]\b"),
    Chip("cpu", "cpu", r"^cpu$", _INT8),  # quantizing costs it more than its integer units save
)
UNKNOWN = Chip("unknown", "", "")


def chip_named(device_kind: str) -> Chip:
    """By a device's `device_kind`, or by the table's own name for its family."""
    matching = (chip for chip in CHIPS if re.search(rf"{chip.pattern}|\b{chip.name}\b", device_kind, re.IGNORECASE))
    return next(matching, UNKNOWN)


def chip_with_capability(capability: float) -> Chip:
    return next((chip for chip in CHIPS if 0 < chip.capability <= capability), UNKNOWN)


def chip_of(device: Any) -> Chip:
    """An NVIDIA card that the table doesn't name is known by its compute capability."""
    chip, capability = chip_named(device.device_kind), str(getattr(device, "compute_capability", ""))
    is_nvidia = re.fullmatch(r"\d+\.\d+", capability)  # AMD's read as gfx942
    return chip_with_capability(float(capability)) if chip is UNKNOWN and is_nvidia else chip
