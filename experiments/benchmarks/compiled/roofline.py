"""A modelled time for each compiled kernel: a launch, plus its memory traffic or its matrix work, whichever is slower.

Caches, tiling and entrywise arithmetic cost nothing here. It is for ratios between contenders, and is no measurement.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

from .hlo import Instruction

_LAUNCH_SECONDS = 2e-6

_NO_KERNEL = frozenset(
    ["after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "partition-id", "tuple"]
)
_READS_A_PART = frozenset({"dynamic-slice", "gather", "slice"})
_UPDATES_IN_PLACE = frozenset({"dynamic-update-slice", "scatter"})
_COLLECTIVES = frozenset({"all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"})


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`bytes` and `operations` are for one of its `runs`. Only matrix work has operations and an `operand_type`."""

    instruction: Instruction
    runs: int
    bytes: float
    operations: float = 0
    operand_type: str = ""

    @property
    def collective(self) -> str | None:
        return _collective(self.instruction)

    def sent(self, cards: int) -> float:
        """The bytes that each card sends, in a ring of them all."""
        others = (cards - 1) / cards
        shares = {None: 0, "all-gather": cards - 1, "all-reduce": 2 * others, "collective-permute": 1}
        return self.runs * self.bytes * shares.get(self.collective, others)


@dataclasses.dataclass(frozen=True)
class Rates:
    """What a device does in a second: bytes to or from its memory, and matrix operations by the operands' type."""

    bytes: float
    operations: Mapping[str, float]

    def seconds(self, kernel: Kernel) -> float:
        if kernel.collective:  # it may overlap with other work, so its bytes are reported instead
            return 0.0
        computing = kernel.operations and kernel.operations / self.operations[kernel.operand_type]
        return kernel.runs * (_LAUNCH_SECONDS + max(kernel.bytes / self.bytes, computing))


def kernels(computation: list[Instruction], runs: int = 1) -> Iterator[Kernel]:
    for each in computation:
        if each.opcode in _NO_KERNEL or each.opcode.endswith("-done"):
            continue
        if each.opcode == "while":
            trips = int(each.attribute(r'"known_trip_count":\{"n":"(\d+)"'))
            yield from kernels(each.callees[1], runs * trips)
        elif each.opcode in ("async-start", "call", "conditional"):
            branches = [list(kernels(callee, runs)) for callee in each.callees]
            yield from max(branches, key=lambda branch: sum(kernel.runs * kernel.bytes for kernel in branch))
        elif each.opcode in ("fusion", "fusion-start"):
            yield from _fused(each, runs)
        else:
            yield _alone(each, runs)


def _collective(instruction: Instruction) -> str | None:
    name = instruction.opcode.removesuffix("-start")
    return name if name in _COLLECTIVES else None


def _alone(instruction: Instruction, runs: int) -> Kernel:
    read = sum(operand.bytes for operand in instruction.operands)
    if _collective(instruction):
        return Kernel(instruction, runs, read)
    if operations := _operations(instruction):
        results = instruction.results[:-1] or instruction.results  # a library call's last one is scratch space
        written = sum(result.bytes for result in results)
        return Kernel(instruction, runs, read + written, operations, _operand_type(instruction))
    return Kernel(instruction, runs, read + instruction.bytes)


def _fused(fusion: Instruction, runs: int) -> Iterator[Kernel]:
    body = fusion.callees[0]
    # In a loop, a library call or a collective is fused with the slices of its operands, which it reads in place.
    if calls := [each for each in body if each.opcode == "custom-call" or _collective(each)]:
        yield from kernels(calls, runs)
        return
    dots = [each for each in body if each.opcode == "dot"]  # Triton's matmuls, with the arithmetic around them
    moved = _read_by(body) + _written_by(body[-1])
    yield Kernel(fusion, runs, moved, sum(map(_operations, dots)), _operand_type(dots[0]) if dots else "")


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


def _operand_type(product: Instruction) -> str:
    """Such as `bf16` or `s8`. The FP8 types are all `f8`."""
    return re.sub(r"e\d.*", "", product.operands[0].results[0].dtype)


def _operations(instruction: Instruction) -> float:
    """A multiplication and an addition for each term of a matrix product, and 0 for any other instruction."""
    target = instruction.attribute(r'custom_call_target="(.*?)"')
    if instruction.opcode == "dot":
        return _matmul_operations(instruction, instruction.attribute(r"lhs_contracting_dims=\{(.*?)\}"))
    if target.startswith("__cublas"):
        return _matmul_operations(instruction, instruction.attribute(r'"lhs_contracting_dimensions":\[(.*?)\]'))
    if target == "__cudnn$blockScaledDot":
        return _matmul_operations(instruction, "-1")
    if target.startswith("__cudnn$conv"):
        return _convolution_operations(instruction, target)
    if target.startswith("__cudnn$fmha"):
        return _attention_operations(instruction, target)
    return 0


def _matmul_operations(matmul: Instruction, contracted_axes: str) -> int:
    shape = matmul.operands[0].results[0].shape
    return 2 * matmul.results[0].size * math.prod(shape[int(axis)] for axis in re.findall(r"-?\d+", contracted_axes))


def _attention_operations(call: Instruction, target: str) -> float:
    """Two matmuls forward, and five backward, where the scores are computed again. A causal mask skips half of each."""
    queries, keys = (operand.results[0] for operand in call.operands[:2])  # batch, tokens, heads, features
    matmuls = 5 if target.endswith("Backward") else 2
    share = 0.5 if "CAUSAL" in call.attribute(r'"mask_type": ?"(\w+)"') else 1
    return 2 * queries.size * keys.shape[1] * matmuls * share


def _convolution_operations(call: Instruction, target: str) -> float:
    """All three of a layer's convolutions do the work of the forward one."""
    first, second, result = call.operands[0].results[0], call.operands[1].results[0], call.results[0]
    weights, outputs = second, result
    if target.endswith("BackwardFilter"):
        weights, outputs = result, second
    elif target.endswith("BackwardInput"):
        outputs = first
    features = weights.shape[call.attribute(r"dim_labels=[^_]+_(\w+)").index("o")]
    return 2 * outputs.size * weights.size / features
