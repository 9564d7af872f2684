"""The format of a `ScaledArray` that was saved without one, as `flax.serialization` does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.formats import Format
from ..core.numerics.blocks import block_counts
from ..core.scaled_array import is_quantized
from ..optim.moments import second_moment_fields

_PRESET_BLOCKS = ((32,), (16,), (128,), (16, 16), (128, 128))


def inferred_format(parts: Mapping[str, Any], path: Sequence[str], target: Any) -> Format:
    """Where the parts' types and shapes don't tell, it is taken to be as the target is, or else as presets are."""
    like = target.format if is_quantized(target) else None
    is_second_moment = _is_second_moment(path)
    if parts["data"].dtype != np.uint8:
        dtype = parts["data"].dtype
    elif like is not None and like.bits == 4:
        dtype = like.dtype
    else:
        dtype = "log4" if is_second_moment else "e2m1"
    block_size = None if parts["scale"].dtype == np.float32 else _block_size(parts["scale"].shape, target.shape, like)
    return Format(dtype, block_size, scale="e4m3" if "outer_scale" in parts else None, signed=not is_second_moment)


def _is_second_moment(path: Sequence[str]) -> bool:
    """Whether it lies in such a field of a state that `dynamic_rescale` wraps."""
    below = path[path.index("inner_state") :] if "inner_state" in path else ()
    return not second_moment_fields().isdisjoint(below)


def _block_size(counts: tuple[int, ...], shape: tuple[int, ...], like: Format | None) -> Any:
    """If no block gives those counts, the first is returned all the same, and a check of the shapes says so."""
    blocks = [like.block, *_PRESET_BLOCKS] if like is not None and like.block else _PRESET_BLOCKS
    block = next((block for block in blocks if block_counts(shape, block) == counts), blocks[0])
    return block[0] if len(block) == 1 else block
