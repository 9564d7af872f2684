"""The scale of a float16 parameter: the power of two nearest 1 that keeps its largest entry from 2^-10 to 2^14.

For any ordinary weight that is 1, so the data is the value, and code that reads or edits the leaves is right.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from ..formats import FLOAT16, Format
from ..layout import Layout
from ..xla.scheduling import barrier, pinned
from .measuring import measure

_CEILING = np.float32(2.0**14)
_SLACK = np.float32(2.0**23)  # how far below the ceiling the largest entry's binade may end


def has_unit_scale(format: Format, layout: Layout) -> bool:
    return layout.is_parameter and format == FLOAT16


def bound_for(x: jax.Array, format: Format, layout: Layout) -> jax.Array | None:
    """The `bound` that makes `scaling.quantize` choose that scale. None for a tensor that fills its range."""
    return _bound(x) if has_unit_scale(format, layout) else None


@jax.jit
def _bound(x: jax.Array) -> jax.Array:
    largest = measure(x)
    bound = jnp.where(largest == 0, _CEILING, jnp.clip(_CEILING, largest, largest * _SLACK))
    return barrier([pinned(bound)])[0]  # or each of its readers would compute it
