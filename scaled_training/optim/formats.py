"""The format that each parameter and moment is stored in."""

from __future__ import annotations

import dataclasses
import enum
import math

from ..core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from ..core.moment import Moment
from ..core.paths import Path
from ..core.policy import Policy
from .moments import Slot


class Form(enum.Enum):
    """What holds an optimizer's moments."""

    PLAIN = enum.auto()  # plain arrays, for plain parameters
    PACKED = enum.auto()  # `Moment`s, for plain parameters
    SCALED = enum.auto()  # `ScaledArray`s, for parameters that are `ScaledArray`s too


def parameter_format(policy: Policy, path: Path, shape: tuple[int, ...], frozen: bool) -> Format:
    """Vectors are few, and a small error in one shifts every token, so they are float32."""
    if _is_vector(path, shape):
        return FLOAT32
    return policy.at(path).frozen if frozen else policy.at(path).params


def implies_packing(policy: Policy) -> bool:
    """Whether it has moments of fewer than 8 bits, which is a request for the least memory."""
    policies = [policy, *(override for _, override in policy.overrides)]
    return any(min(each.first_moment.bits, each.second_moment.bits) < 8 for each in policies)


def moment_format(policy: Policy, form: Form, slot: Slot, shape: tuple[int, ...], least_bits: int) -> Format:
    path, field = slot.parameter, "first_moment" if slot.order == 1 else "second_moment"
    format: Format = getattr(policy.at(path), field)
    if form is Form.PLAIN:
        return FLOAT32 if max(format.bits, least_bits) > 16 else BFLOAT16
    if form is Form.SCALED and _is_vector(path, shape):
        return FLOAT32
    if (len(shape) < 2 or _is_named_as_vector(path)) and format.grid.needs_blocks:
        format = getattr(Policy.of("fp8"), field)
    if format.bits < least_bits:  # The scale keeps its shape, so that a state that was saved in fewer bits fits.
        format = Format((FLOAT32 if least_bits > 16 else FLOAT16).dtype, format.block_size)
    elif slot.order == 2:  # Squares span twice the exponents that gradients do.
        format = dataclasses.replace(format, signed=False)
    return Moment.suitable(format) if form is Form.PACKED else format


def _is_vector(path: Path, shape: tuple[int, ...]) -> bool:
    return math.prod(shape[:-1]) == 1 or _is_named_as_vector(path)


def _is_named_as_vector(path: Path) -> bool:
    """No shape tells a scanned stack of vectors from a matrix, so Flax's names for them are taken as a hint.

    The hint only ever adds bits. A transform refuses a stack that it has missed: see `label/vectors.py`.
    """
    return path[-1:] in (("bias",), ("scale",))
