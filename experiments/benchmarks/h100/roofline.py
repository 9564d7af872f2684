"""A modelled time for each compiled kernel: a launch, plus its memory traffic or its matrix work, whichever is slower.

Caches, tiling and entrywise arithmetic cost nothing here. It is for ratios between contenders, and is no measurement.
"""

from __future__ import annotations

import collections
import dataclasses
import json
import math
from collections.abc import Iterator

from .hlo import Instruction

# What large kernels reach on an H100, rather than the data sheet's peaks. A float32 matmul runs as TF32.
_BYTES_PER_SECOND = 3e12
_OPERATIONS_PER_SECOND = {8: 1400e12, 16: 750e12, 32: 375e12}
_LAUNCH_SECONDS = 2e-6

_NO_KERNEL = frozenset(
    ["after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "partition-id", "tuple"]
)
_READS_A_PART = frozenset({"dynamic-slice", "gather", "slice"})
_UPDATES_IN_PLACE = frozenset({"dynamic-update-slice", "scatter"})


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`bytes` and `operations` are for one of its `runs`. `operand_bits` is 0 unless it is a matmul or convolution."""

    instruction: Instruction
    runs: int
    bytes: float
    operations: float = 0
    operand_bits: int = 0

    @property
    def seconds(self) -> float:
        computing = self.operations and self.operations / _OPERATIONS_PER_SECOND[self.operand_bits]
        return self.runs * (_LAUNCH_SECONDS + max(self.bytes / _BYTES_PER_SECOND, computing))


def kernels(computation: list[Instruction], runs: int = 1) -> Iterator[Kernel]:
    for each in computation:
        target = each.attribute(r'custom_call_target="(.*?)"')
        read = sum(operand.bytes for operand in each.operands)
        if each.opcode == "while":
            trips = int(each.attribute(r'"known_trip_count":\{"n":"(\d+)"'))
            yield from kernels(each.callees[1], runs * trips)
        elif each.opcode in ("call", "conditional"):
            branches = [list(kernels(callee, runs)) for callee in each.callees]
            yield from max(branches, key=lambda branch: sum(kernel.seconds for kernel in branch))
        elif each.opcode in ("fusion", "fusion-start"):
            # In a loop, a library call is fused with the slices of its operands, which it reads in place.
            calls = [x for x in each.callees[0] if x.opcode == "custom-call"]
            yield from kernels(calls, runs) if calls else [_fused(each, runs)]
        elif target.startswith(("__cublas", "__cudnn$conv")):  # a later result is scratch space
            count = _matmul_operations(each) if "cublas" in target else _convolution_operations(each, target)
            yield Kernel(each, runs, read + each.results[0].bytes, count, each.operands[0].results[0].bits)
        elif each.opcode not in _NO_KERNEL and not each.opcode.endswith("-done"):
            yield Kernel(each, runs, read + each.bytes)


def _fused(fusion: Instruction, runs: int) -> Kernel:
    return Kernel(fusion, runs, _read_by(fusion.callees[0]) + _written_by(fusion.callees[0][-1]))


def _read_by(fusion: list[Instruction]) -> float:
    entries: dict[Instruction, float] = collections.defaultdict(float, {fusion[-1]: fusion[-1].size})
    for each in reversed(fusion):
        entries[each] = min(entries[each], each.size)
        for operand in each.operands[each.opcode in _UPDATES_IN_PLACE :]:
            is_partial = operand.size == each.size or (each.opcode in _READS_A_PART and operand is each.operands[0])
            entries[operand] += entries[each] if is_partial else operand.size
    return sum(x.bytes * entries[x] / x.size for x in fusion if x.opcode == "parameter" and x.size)


def _written_by(root: Instruction) -> float:
    if root.opcode in ("bitcast", "tuple"):
        return sum(map(_written_by, root.operands))
    if root.opcode == "scatter":  # each target is read as well
        return 2 * root.operands[-1].bytes
    return root.operands[1].bytes if root.opcode == "dynamic-update-slice" else root.bytes


def _matmul_operations(call: Instruction) -> int:
    axes = json.loads(call.attribute(r'"lhs_contracting_dimensions":(\[.*?\])'))
    return 2 * call.results[0].size * math.prod(call.operands[0].results[0].shape[int(axis)] for axis in axes)


def _convolution_operations(call: Instruction, target: str) -> float:
    """All three of a layer's convolutions do the work of the forward one."""
    first, second, result = call.operands[0].results[0], call.operands[1].results[0], call.results[0]
    weights = result if target.endswith("BackwardFilter") else second
    outputs = second if weights is result else first if target.endswith("BackwardInput") else result
    features = weights.shape[call.attribute(r"dim_labels=[^_]+_(\w+)").index("o")]
    return 2 * outputs.size * weights.size / features
