"""`ScaledArray`: a tensor held as `data * scale`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from . import scaling
from .blocks import block_count
from .formats import Format
from .markers import refuse_derivative


@jax.tree_util.register_pytree_with_keys_class
class ScaledArray:
    """A float32 tensor held as `data * scale`. Make one with `as_scaled_array`.

    Invariants:
      * `scale` is a power of two from 2^-126 to 2^126. Zero, infinity and NaN live in `data` alone.
      * Without blocks, `scale` is a float32 scalar. `vmap` and `scan` may stack it along leading axes.
      * With blocks, `scale` has one E8M0 byte for each `block_size` entries of the last axis. The last
        block may be short.

    Operators and indexing widen, and return plain arrays. As a pytree its leaves are `data` and `scale`,
    so use `st.tree`, or call `asarray` first, for leafwise arithmetic on a tree that holds one.
    """

    __slots__ = ("block_size", "data", "scale")
    __array_priority__ = 1000  # NumPy's operators defer to ours

    def __init__(self, data: Any, scale: Any, block_size: int | None = None) -> None:
        # No checks here: JAX rebuilds pytrees around shardings, axes and other things that aren't arrays.
        self.data = data
        self.scale = scale
        self.block_size = block_size

    def tree_flatten_with_keys(self) -> tuple[Any, int | None]:
        key = jax.tree_util.GetAttrKey
        return ((key("data"), self.data), (key("scale"), self.scale)), self.block_size

    @classmethod
    def tree_unflatten(cls, block_size: int | None, children: Any) -> ScaledArray:
        data, scale = children
        return cls(data, scale, block_size)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of the values. `data.dtype` is the type that holds them."""
        return np.dtype(np.float32)

    @property
    def format(self) -> Format:
        return Format(self.data.dtype, self.block_size)

    def __jax_array__(self) -> jax.Array:
        data, scale = checked_parts(self)
        return scaling.widen_saturating(*refuse_derivative((data, scale)), self.block_size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype=dtype)

    def astype(self, dtype: Any) -> jax.Array:
        return self.__jax_array__().astype(dtype)

    def item(self) -> float:
        return self.__jax_array__().item()

    def __format__(self, spec: str) -> str:
        return format(self.__jax_array__(), spec) if spec else repr(self)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.__jax_array__())

    def __repr__(self) -> str:
        if not hasattr(self.data, "dtype") or not hasattr(self.scale, "dtype") or self.data.dtype.kind in "biu":
            return f"ScaledArray(data={self.data!r}, scale={self.scale!r}, block_size={self.block_size})"
        held = f"shape={self.shape}, data={self.data.dtype.name}"
        if self.block_size is not None:
            held += f", block_size={self.block_size}"
        if not all(_is_readable(part) for part in (self.data, self.scale)):
            return f"ScaledArray({held})"
        if self.scale.ndim == 0:
            held += f", scale={float(self.scale):g}"
        values = np.array2string(np.asarray(self), separator=", ", prefix="ScaledArray(", threshold=32)
        return f"ScaledArray({values}, {held})"

    __hash__ = None  # type: ignore[assignment]

    # Filled in below.
    __getitem__: Callable[..., jax.Array]


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return isinstance(x, np.ndarray) or (isinstance(x, jax.Array) and x.is_fully_addressable and not x.is_deleted())


def checked_parts(x: ScaledArray) -> tuple[jax.Array, jax.Array]:
    """The data and scale as JAX arrays, once they are known to fit each other."""
    data, scale = jnp.asarray(x.data), jnp.asarray(x.scale)
    Format(data.dtype, x.block_size)
    if x.block_size is None:
        expected = data.shape[: scale.ndim]
    else:
        expected = (*data.shape[:-1], block_count(data.shape[-1], x.block_size))
    if scale.shape != expected:
        raise ValueError(
            f"A ScaledArray with data of shape {data.shape} and block_size={x.block_size} needs a scale of shape "
            f"{expected if x.block_size else ()}, but has {scale.shape}. Was it sliced or reshaped leaf by leaf? "
            "Call st.asarray first."
        )
    return data, scale if scale.dtype == scaling.BLOCK_SCALE_DTYPE else scale.astype(jnp.float32)


def is_scaled(x: Any) -> bool:
    return isinstance(x, ScaledArray)


def widened(x: Any) -> Any:
    return x.__jax_array__() if is_scaled(x) else x


def widened_cheaply(x: Any) -> Any:
    """As `widened`, for an optimizer's values: they are nowhere near float32's limit, and need no saturating."""
    return scaling.widen_plainly(*refuse_derivative(checked_parts(x)), x.block_size) if is_scaled(x) else x


def _widening(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(widened, operands))


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: function(other, widened(self))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(ScaledArray, f"__{_name}__", _widening(getattr(operator, _name)))
    setattr(ScaledArray, f"__r{_name}__", _reflected(getattr(operator, _name)))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem"):
    setattr(ScaledArray, f"__{_name}__", _widening(getattr(operator, _name)))
for _type in (float, int, bool):
    setattr(ScaledArray, f"__{_type.__name__}__", _widening(_type))


def _restore(target: ScaledArray, state: Any) -> ScaledArray:
    if not isinstance(state, dict) or set(state) != {"data", "scale"}:
        raise ValueError(
            f"The saved value at {serialization.current_path()} is a plain array, and the target is a ScaledArray. "
            "Restore into st.asarray(target), then convert."
        )
    found = state["data"].dtype, np.shape(state["scale"])
    if found != (target.data.dtype, np.shape(target.scale)):
        raise ValueError(
            f"The saved value at {serialization.current_path()} has {found[0]} data and a scale of shape {found[1]}, "
            f"and the target is {target.format}. Restore into a state made with the policy that it was saved under."
        )
    return ScaledArray(state["data"], state["scale"], target.block_size)


serialization.register_serialization_state(ScaledArray, lambda x: {"data": x.data, "scale": x.scale}, _restore)
