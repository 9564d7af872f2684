"""Counts a plan's matmul work: how much of it is 8-bit, and how much is inside kernels that no policy can enter."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from jax.extend.core import jaxprs_in_params

from ..axes import factor_axes
from ..program import Program, Scan, ShardMap, Step
from ..registry import Trait
from ..trace import flatten
from .steps import Product


@dataclasses.dataclass(frozen=True)
class Work:
    """Floating-point operations, two for each term of a sum.

    Each branch of a `cond` counts, and the body of a `while_loop` counts once.

    Attributes:
      products: those of each matmul and convolution that the plan has formats for.
      kernels: those of each step that hides its matmuls, such as a Pallas kernel. 0 where they can't be counted.
    """

    products: dict[Product, int]
    kernels: dict[Step, int]

    @classmethod
    def of(cls, program: Program) -> Work:
        work = cls({}, {})
        for step, times in _runs(program):
            if isinstance(step, Product):
                work.products[step] = times * _of_product(step)
            elif (operations := _of_kernel(step)) or step.has(Trait.KERNEL):
                work.kernels[step] = times * operations
        return work

    @property
    def eight_bit_share(self) -> float | None:
        """Of operands with 8 bits or fewer. None if there is no work."""
        return self._share(sum(count for step, count in self.products.items() if step.formats[0].bits <= 8))

    @property
    def quantized_share(self) -> float | None:
        """Of operands that the plan gives fewer than 32 bits."""
        return self._share(sum(count for step, count in self.products.items() if step.is_quantized))

    @property
    def kernel_share(self) -> float | None:
        return self._share(sum(self.kernels.values()))

    def _share(self, operations: int) -> float | None:
        total = sum(self.products.values()) + sum(self.kernels.values())
        return operations / total if total else None


def _runs(program: Program, times: int = 1) -> Iterator[tuple[Step, int]]:
    """Each step, and how often it runs on all devices together."""
    for step in program.steps:
        yield step, times
        for inner in step.programs:
            yield from _runs(inner, times * _repetitions(step))


def _repetitions(call: Step) -> int:
    if isinstance(call, ShardMap):
        return math.prod(call.params["mesh"].shape[axis] for axis in call.params["newly_manual_axes"])
    return call.length if isinstance(call, Scan) else 1


def _of_product(product: Step) -> int:
    (lhs, rhs), (_, rhs_axes) = product.factors, factor_axes(product)
    columns = math.prod(rhs.shape[axis] for axis in rhs_axes.free)
    if product.has(Trait.CONVOLVES):
        zeros_skipped = math.prod(product.params["lhs_dilation"])  # as in a strided convolution's input gradient
        return 2 * product.result.size * rhs.size // (columns * zeros_skipped)
    return 2 * lhs.size * columns


def _of_kernel(step: Step) -> int:
    """By a Pallas kernel's own estimate, or else by the matmuls inside the step, on each point of any grid."""
    if step.has(Trait.ATTENDS):
        return _of_attention(step)
    if estimate := getattr(step.params.get("cost_estimate"), "flops", 0):
        return int(estimate)
    total = 0
    for jaxpr in jaxprs_in_params(step.params):
        for inner, times in _runs(flatten(jaxpr)):
            total += times * (_of_product(inner) if inner.is_product else _of_kernel(inner))
    grid = getattr(step.params.get("grid_mapping"), "grid", ())
    return total * math.prod(size for size in grid if isinstance(size, int))


def _of_attention(step: Step) -> int:
    """cuDNN's has two matmuls forward, and five backward. A causal mask skips half of each."""
    queries, keys = step.inputs[:2]
    has_heads_first = step.params["layout"] == 1
    key_count = keys.shape[2 if has_heads_first else 1]
    matmul_count = 5 if step.place.is_backward else 2
    operations = 2 * queries.size * key_count * matmul_count
    return operations // 2 if "CAUSAL" in step.params["mask_type"].name else operations
