"""How much of a plan's matmul work is narrow. A function whose products the policy can't reach is accurate in vain."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from jax.extend.core import jaxprs_in_params

from ..transform.axes import factor_axes
from ..transform.plan.steps import Product
from ..transform.program import Program, Scan, Step
from ..transform.registry import Trait
from ..transform.trace import flatten
from .naming import source_line


@dataclasses.dataclass
class Work:
    """Multiplications. Each branch of a `cond` counts, and the body of a `while_loop` counts once.

    Attributes:
      out_of_reach: the primitives that hide products from the policy, such as Pallas kernels, with their lines.
    """

    narrow: int = 0
    total: int = 0
    out_of_reach: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, program: Program) -> Work:
        work = cls()
        for step, times, kernel in _products(program, 1, None):
            count = times * _multiplications(step)
            work.total += count
            work.narrow += count if isinstance(step, Product) and step.is_quantized else 0
            name = kernel and f"{kernel.name} at {source_line(kernel)}"
            if name and name not in work.out_of_reach:
                work.out_of_reach.append(name)
        return work

    @property
    def narrow_share(self) -> float | None:
        return self.narrow / self.total if self.total else None


def _products(program: Program, times: int, kernel: Step | None) -> Iterator[tuple[Step, int, Step | None]]:
    """Each product, how often it runs, and any primitive that it is hidden in."""
    for step in program.steps:
        if step.is_product:
            yield step, times, kernel
        for inner in step.programs:
            yield from _products(inner, times * _repetitions(step), kernel)
        for jaxpr in jaxprs_in_params(step.params):
            yield from _products(flatten(jaxpr), times * _repetitions(step), kernel or step)


def _repetitions(step: Step) -> int:
    if isinstance(step, Scan):
        return step.length
    grid = getattr(step.params.get("grid_mapping"), "grid", ())  # of a Pallas kernel
    return math.prod(size for size in grid if isinstance(size, int))


def _multiplications(product: Step) -> int:
    (lhs, rhs), (_, rhs_axes) = product.factors, factor_axes(product)
    columns = math.prod(rhs.shape[axis] for axis in rhs_axes.free)
    if product.has(Trait.CONVOLVES):
        return product.result.size * rhs.size // columns
    return lhs.size * columns
