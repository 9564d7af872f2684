"""The format that each parameter and moment is stored in."""

from __future__ import annotations

from ..core.formats import Format
from ..core.paths import Path
from ..core.policy import Policy


def stored_format(policy: Policy, field: str, path: Path, ndim: int) -> Format:
    """The format of a parameter or of its moment. Vectors are few and sensitive, and stay as `fp8` holds them.

    A stack of vectors, as a scanned model has, is known by Flax's names for them.
    """
    format: Format = getattr(policy.at(path), field)
    is_vector = ndim < 2 or path[-1:] in (("bias",), ("scale",))
    if field == "frozen":
        return stored_format(policy, "params", path, ndim) if is_vector and format.bits <= 8 else format
    return getattr(Policy.of("fp8"), field) if is_vector and not format.grid.has_nan else format
