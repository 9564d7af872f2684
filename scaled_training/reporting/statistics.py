"""What quantizing did to a tensor: reduced on the device, and summed on the host over a loop's iterations."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.xla.mesh import unsharded

_UNITS = (2.0**-80, 1.0, 2.0**80)
_LONGEST_SUM = 1 << 20  # that float32 adds up well enough, one term at a time
_BULK = 0.9  # of the entries
_SAMPLE = 1024  # entries, for medians and typical magnitudes


@jax.jit
def summarize(exact: Any, rounded: Any, scales: Any, largest: Any) -> tuple[Any, ...]:
    """The arguments of `Comparison.add`. `largest` is the format's largest value."""
    x, y, scales = (jnp.atleast_1d(unsharded(jnp.asarray(each, jnp.float32))) for each in (exact, rounded, scales))
    stride = next(n for n in itertools.count(-(-x.size // _SAMPLE)) if math.gcd(n, x.size) == 1)
    sample, top = jnp.stack([x.ravel()[::stride], y.ravel()[::stride]]), jnp.max(scales)
    finite = jnp.isfinite(x) & jnp.isfinite(y)
    magnitude, error = (jnp.where(finite, jnp.abs(each), 0) for each in (x, y - x))
    counted = ((magnitude > 0) & (y == 0), magnitude > largest * top, ~finite)
    parts = (*(each.astype(jnp.int32) for each in counted), *_squares(magnitude), *_squares(error), magnitude)
    operations = (*[jnp.add] * (len(parts) - 1), jnp.maximum, jnp.minimum)
    totals = (*parts, jnp.where(magnitude > 0, magnitude, np.inf))
    for axes in [range(x.ndim)] if x.size <= _LONGEST_SUM else [[x.ndim - 1], range(x.ndim - 1)]:
        totals = reduce_together(totals, operations, axes)
    return totals, sample, jnp.min(scales), top


def _squares(x: jax.Array) -> list[jax.Array]:
    """In three units, of which one keeps their sum within float32's range."""
    return [(x * np.float32(1 / unit)) ** 2 for unit in _UNITS]


def _sum_of_squares(sums: Sequence[Any]) -> float:
    """From the sums of `_squares`. The smallest unit that didn't overflow is the most accurate."""
    return next((float(x) * unit**2 for x, unit in zip(sums, _UNITS, strict=True) if np.isfinite(x)), math.inf)


def reduce_together(arrays: tuple[Any, ...], operations: tuple[Any, ...], axes: Sequence[int]) -> Any:
    """Reduces the arrays in one pass, so that none is ever held."""
    starts = tuple(
        np.array(np.inf if f is jnp.minimum else 0, x.dtype) for f, x in zip(operations, arrays, strict=True)
    )

    def combine(left: Any, right: Any) -> tuple[Any, ...]:
        return tuple(f(a, b) for f, a, b in zip(operations, left, right, strict=True))

    return lax.reduce(arrays, starts, combine, axes)


@dataclasses.dataclass
class Comparison:
    """Quantized values against exact ones. Shares are of all entries; errors are over the finite ones."""

    entries: int = 0
    underflowed: int = 0
    saturated: int = 0
    non_finite: int = 0
    largest: float = 0.0
    smallest: float = math.inf
    largest_scale: float = 0.0
    smallest_scale: float = math.inf
    _nonzero: int = 0
    _log_sum: float = 0.0
    _squares: float = 0.0
    _squared_error: float = 0.0
    _median_errors: list[float] = dataclasses.field(default_factory=list)
    _bulk_errors: list[float] = dataclasses.field(default_factory=list)

    def add(self, entries: int, totals: Any, sample: Any, smallest_scale: Any, largest_scale: Any) -> None:
        underflowed, saturated, non_finite, *sums, largest, smallest = (x.item() for x in totals)
        self.entries += entries
        self.underflowed += underflowed
        self.saturated += saturated
        self.non_finite += non_finite
        self.largest, self.smallest = max(self.largest, largest), min(self.smallest, smallest)
        if np.isfinite(largest_scale):
            self.largest_scale = max(self.largest_scale, float(largest_scale))
            self.smallest_scale = min(self.smallest_scale, float(smallest_scale))
        self._squares += _sum_of_squares(sums[:3])
        self._squared_error += _sum_of_squares(sums[3:])
        x, y = sample[:, np.isfinite(sample).all(0) & (sample[0] != 0)].astype(np.float64)
        if x.size:
            self._nonzero += x.size
            self._log_sum += float(np.log2(np.abs(x)).sum())
            self._median_errors.append(float(np.median(np.abs(y / x - 1))))
            self._bulk_errors.append(float(np.median(np.abs(y - x)) / np.quantile(np.abs(x), _BULK)))

    def share(self, count: int) -> float:
        return count / max(self.entries, 1)

    @property
    def typical(self) -> float:
        """The geometric mean of the sampled magnitudes that aren't zero."""
        return 2 ** (self._log_sum / self._nonzero) if self._nonzero else self.largest

    @property
    def bulk_error(self) -> float:
        """The typical error, over the size of the larger entries that are no outliers."""
        return float(np.median(self._bulk_errors or [0]))

    @property
    def overall_error(self) -> float:
        """The relative L2 error."""
        return math.sqrt(self._squared_error / self._squares) if self._squares else 0.0

    @property
    def error(self) -> float:
        """The larger of the relative L2 error and the median entry's: an outlier hides the rest from the first."""
        return max(self.overall_error, float(np.median(self._median_errors or [0])))
