"""All that the library knows about the forms that earlier releases saved.

| Release | What it saved in another way |
|---|---|
| 1 | A pickled `ScaledArray` has a `block_size` and no layout. A `Policy` lacks fields, which take their defaults. |
| 1, 2 | In an Orbax checkpoint a scale's name doesn't give its format, and there is no guard. |
| 2 | A pickled layout has False for no policy. |
| 1, 2, 3 | A parameter's float16 data fills the type's range. In an Orbax checkpoint a tensor's scale is a float32. |

They also stored vectors, sums and Muon's momentum in fewer bits, and packed the moments of plain parameters. That needs
no rule: `st.restore` converts between any two forms, and `flax.serialization` into any that holds the values.
A pickle also names `Layout`, `Fold`, `Moment.tree_unflatten`, `_state_under` and `_blank`, so those can't move.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .layout import Layout
from .numerics import scaling, unit_scale


def pickled_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A `ScaledArray`'s layout and parts, from those in a pickle."""
    layout = fields["layout"] if "layout" in fields else Layout(fields["block_size"])
    parts = {name: fields.get(name) for name in ("data", "scale", "outer_scale")}
    return {"layout": layout._replace(policy=layout.policy or None), **parts}


def names_its_format(scale_key: str, types: Mapping[str, Any]) -> bool:
    """Whether the scale's name gives the format, for a tensor in a checkpoint whose leaves have these types."""
    return scale_key != "scale" or "guard" in types or types[scale_key] == np.uint32


def with_unit_scale(layout: Layout, parts: Mapping[str, Any]) -> Mapping[str, Any]:
    """A saved tensor's parts. A parameter takes today's scale if that loses no bit, and otherwise at its next step."""
    data, scale = parts["data"], parts["scale"]
    if not unit_scale.has_unit_scale(layout.format(data), layout) or np.ndim(scale):
        return parts
    if not isinstance(scale, jax.core.Tracer) and scale == 1:
        return parts
    return dict(zip(("data", "scale"), _rescaled_if_exact(data, scale, layout), strict=True))


@jax.jit(static_argnames="layout")
def _rescaled_if_exact(data: jax.Array, scale: jax.Array, layout: Layout) -> list[jax.Array]:
    values, format = scaling.dequantize(data, scale), layout.format(data)
    rescaled = scaling.quantize(values, format, unit_scale.bound_for(values, format, layout))
    is_exact = jnp.all(scaling.dequantize(*rescaled) == values)
    return [jnp.where(is_exact, new, old) for new, old in zip(rescaled, (data, scale), strict=True)]
