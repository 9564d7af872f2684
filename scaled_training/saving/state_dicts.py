"""`flax.serialization` for `ScaledArray`s. It saves their parts, unfolded, and no format."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import serialization

from ..core import storage
from ..core.earlier_releases import with_unit_scale
from ..core.formats import Format
from ..core.layout import Layout
from ..core.moment import Moment
from ..core.scaled_array import ScaledArray, checked
from .inference import inferred_format


def _restore_scaled(target: ScaledArray, state: Any) -> ScaledArray:
    if not _has_parts(state):
        raise ValueError(
            f"The saved value at {serialization.current_path()} is a plain array, and the target is a ScaledArray. "
            "Restore into st.asarray(target), then convert."
        )
    is_alike = set(state) == set(target.parts()) and np.shape(state["scale"]) == np.shape(target.raw_scale)
    if is_alike and state["data"].dtype == target.data.dtype:
        return ScaledArray.of(target.layout, **with_unit_scale(target.layout, state))
    if not is_alike and target.format.dtype != jnp.float32:
        raise _another_policy(target, state)
    return storage.in_format(_saved(target, state), target.format, like=target.layout)


def _restore_moment(target: Moment, state: Any) -> Moment:
    """It may have been saved with other scales, or as a plain array."""
    return target.holding(_saved(target, state) if _has_parts(state) else jnp.asarray(state))


def _has_parts(state: Any) -> bool:
    return isinstance(state, dict) and {"data", "scale"} <= set(state)


def _saved(target: ScaledArray, state: dict[str, Any]) -> ScaledArray:
    """It may have fewer bits than the target."""
    format = inferred_format(state, serialization.current_path().split("/"), target)
    if not _converts_exactly(format, target.format):
        raise _another_policy(target, state)
    return checked(ScaledArray.of(Layout.of(format, target.shape), **state))


def _converts_exactly(saved: Format, target: Format) -> bool:
    """Whether every value of one type of data is a value of the other."""
    return target.dtype in (saved.dtype, jnp.float32) or (target.dtype == jnp.float16 and saved.bits <= 8)


def _another_policy(target: ScaledArray, state: dict[str, Any]) -> ValueError:
    return ValueError(
        f"The saved value at {serialization.current_path()} has {state['data'].dtype} data and a scale of shape "
        f"{np.shape(state['scale'])}, and the target is {target.format}. "
        "Restore into a state made with the policy that it was saved under."
    )


serialization.register_serialization_state(ScaledArray, ScaledArray.parts, _restore_scaled)
serialization.register_serialization_state(Moment, lambda moment: moment.unfolded().parts(), _restore_moment)
