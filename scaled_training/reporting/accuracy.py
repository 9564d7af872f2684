"""How far a function's results are from float32's, and how far its formats alone would put them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.formats import E4M3, Format
from ..core.numerics.noise import noise_bits
from ..core.xla.mesh import unsharded
from ..transform.label import Labels
from ..transform.plan import Plan
from ..transform.program import Scan, Step
from ..transform.registry import Family, Trait
from .emulation import rounded_to
from .statistics import reduce_together

# By the least mantissa bits that it takes: the error that one rounding may explain, and that any number may.
# Healthy models stay under about half of these. An error of 0.45 is a gradient's cosine of 0.9.
_EXPLAINED = {23: (1e-3, 0.02), 10: (0.02, 0.1), 7: (0.08, 0.25), 2: (0.2, 0.45), 0: (0.5, 0.9)}
_LEAST_LEAF_LIMIT = 0.2
_SKETCH = 65521  # a prime, so that no row or column falls into a few sums


@jax.jit
def sketch(x: Any) -> tuple[jax.Array, jax.Array]:
    """What two runs are compared by, so that no large result is ever held: values, and counts of non-finite entries.

    Past `_SKETCH` entries, they are summed into that many with fixed random signs. That keeps a distance to about 1%.
    """
    x = unsharded(jnp.asarray(jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x, jnp.float32)).ravel()
    if x.size <= _SKETCH:
        return x, jnp.zeros((), jnp.int32)
    x = jnp.pad(x, (0, -x.size % _SKETCH)).reshape(-1, _SKETCH)
    signed = jnp.where(noise_bits(jnp.uint32(0), x.shape) >> 31 == 0, x, -x)
    parts = jnp.where(jnp.isfinite(x), signed, 0), (~jnp.isfinite(x)).astype(jnp.int32)
    return reduce_together(parts, (jnp.add, jnp.add), [0])


def non_finite_count(sketched: Any) -> int:
    return int(np.sum(sketched[1]) + np.sum(~np.isfinite(sketched[0])))


def _sums(got: Any, want: Any) -> list[float]:
    """The squares of the difference, of `want` and of `got`; and whether more entries aren't finite."""
    is_finite = np.isfinite(got[0]) & np.isfinite(want[0])
    x, y = (each[0][is_finite].astype(np.float64) for each in (got, want))
    return [np.sum((x - y) ** 2), np.sum(y**2), np.sum(x**2), non_finite_count(got) > non_finite_count(want)]


def _relative(sums: np.ndarray) -> float:
    error, wanted, _, lost = sums
    if lost or (error and not wanted):
        return math.inf
    return math.sqrt(error / wanted) if wanted else 0.0


class Errors:
    """Relative L2 errors: of each result, of the gradients as one vector, and of the other results as another."""

    def __init__(self, got: Sequence[Any], want: Sequence[Any], is_gradient: Sequence[bool]) -> None:
        table = list(map(_sums, got, want))
        sums, chosen = np.array(table, np.float64).reshape(-1, 4), np.array(is_gradient, bool)
        self.leaves = np.array([_relative(row) for row in sums])
        self.is_gradient, self.is_zero = chosen, sums[:, 1] == 0
        self.forward, self.gradient = _relative(sums[~chosen].sum(0)), _relative(sums[chosen].sum(0))
        error, wanted, got, lost = sums[chosen].sum(0)
        is_defined = wanted > 0 and not lost and math.isfinite(error)
        self.cosine = float((wanted + got - error) / (2 * math.sqrt(wanted * got) or math.inf)) if is_defined else None


@dataclasses.dataclass(frozen=True)
class Limits:
    """The largest errors that a plan's formats explain."""

    forward: float
    gradient: float
    mantissa_bits: int

    @classmethod
    def of(cls, plan: Plan, labels: Labels, stored: Iterable[Format] = ()) -> Limits:
        """Rounding errors add up as the root of their number. At a kink, such as ReLU's, one flips a whole gradient."""
        steps = list(plan.program.all_steps())
        quantizing = [step for step in steps if rounded_to(step)]
        formats = [*(format for step in quantizing for format in rounded_to(step)), *stored]
        casts = {x.dtype for step in steps for x in step.outputs if x.has_type(jnp.floating)}
        bits = min([*map(_precision, formats)] + [jnp.finfo(dtype).nmant for dtype in casts] + [23])
        one, most = next(limits for least, limits in _EXPLAINED.items() if bits >= least)
        has_kinks = any(map(_is_kink, labels.flow.steps))
        repeats = max([step.length for step in steps if isinstance(step, Scan)], default=1)
        counts = sum(not step.place.is_backward for step in quantizing), len(quantizing)
        forward, gradient = (min(most, one * math.sqrt(max(count * repeats, 1))) for count in counts)
        return cls(forward, most if has_kinks else gradient, int(bits))

    def of_leaves(self, errors: Errors) -> np.ndarray:
        return np.maximum(2 * np.where(errors.is_gradient, self.gradient, self.forward), _LEAST_LEAF_LIMIT)


def _precision(format: Format) -> int:
    """Mantissa bits. Most entries of a row are far below its largest, and there an integer has about as many as FP8."""
    return E4M3.grid.mantissa_bits if format.is_integer_rows else format.grid.mantissa_bits


def _is_kink(step: Step) -> bool:
    """A comparison of floats, other than a test for NaN or infinity."""
    if step.family not in (Family.COMPARES, Family.RANKS) or step.has(Trait.FINDS_NON_FINITE):
        return False
    tests_for_nan = step.has(Trait.EQUALS) and step.inputs[0] is step.inputs[1]
    return step.inputs[0].has_type(jnp.floating) and not tests_for_nan
