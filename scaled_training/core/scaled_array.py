"""`ScaledArray`: a tensor held as `data * scale`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from . import guard
from .earlier_releases import pickled_fields
from .formats import Format
from .layout import Layout
from .numerics import scaling, unit_scale
from .tracing.markers import inside_autoscale, mark_policy, refuse_derivative

_UNMADE = object()


@jax.tree_util.register_pytree_with_keys_class
class ScaledArray:
    """A float32 tensor held as `data * scale`. Make one with `as_scaled_array`.

    Invariants:
      * `scale` is a power of two from 2^-126 to 2^126. Zero, infinity and NaN live in `data` alone.
      * Without blocks, `scale` is a float32 scalar. `vmap` and `scan` may stack it along leading axes.
      * With blocks, `scale` has one E8M0 byte for each. They run along the last axes, and the last may be short.
        TPUs lack that type, so the leaf, `raw_scale`, is the same byte as a uint8.
      * A train state's float16 parameter has a scale of 1, unless its largest entry is below 2^-10 or above 2^14.
      * Where `format` says more than the data's type does, only `asarray` can read the parts. 4-bit data has two
        entries in a byte. An unsigned format uses the sign bit for range. E4M3 scales are under an `outer_scale`.

    Operators and indexing dequantize, and return plain arrays. As a pytree its leaves are `data`, any block scales, and
    a guard that holds the tensor's scale and has no arithmetic. To compute with such a tree, use `st.tree`.
    """

    # The tensor's scale and its guard say the same. One that is `_UNMADE` is made from the other on demand.
    __slots__ = ("_block_scales", "_guard", "_tensor_scale", "data", "layout")
    __array_priority__ = 1000  # NumPy's operators defer to ours

    def __init__(self, data: Any, scale: Any, block_size: int | tuple[int, int] | None = None) -> None:
        # No checks here: JAX rebuilds pytrees around shardings, axes and other things that aren't arrays.
        self._assign(Layout(block_size), data, scale)

    def _assign(self, layout: Layout, data: Any, scale: Any, outer_scale: Any = None) -> None:
        self.layout, self.data = layout, data
        self._guard: Any = _UNMADE
        self._tensor_scale: Any = outer_scale
        self._block_scales: Any = None
        self.scale = scale

    @classmethod
    def of(cls, layout: Layout, data: Any, scale: Any, outer_scale: Any = None) -> Self:
        """From another one's `layout`, and parts like its own."""
        array = object.__new__(cls)
        array._assign(layout, data, scale, outer_scale)
        return array

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {"layout": self.layout, **self.parts()}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self._assign(**pickled_fields(state[1]))

    @property
    def scale(self) -> Any:
        is_e8m0 = _is_array_of(self._block_scales, scaling.BLOCK_SCALE_DTYPE)
        return self._block_scales.view(jnp.float8_e8m0fnu) if is_e8m0 else self.raw_scale

    @scale.setter
    def scale(self, scale: Any) -> None:
        if self.block_size is None:
            self._tensor_scale, self._guard = scale, _UNMADE
        else:
            is_e8m0 = _is_array_of(scale, jnp.float8_e8m0fnu)
            self._block_scales = scale.view(scaling.BLOCK_SCALE_DTYPE) if is_e8m0 else scale

    @property
    def raw_scale(self) -> Any:
        return self._made_tensor_scale() if self.block_size is None else self._block_scales

    @property
    def outer_scale(self) -> Any:
        return self._made_tensor_scale() if self.layout.has_outer_scale else None

    def parts(self) -> dict[str, Any]:
        outer = {"outer_scale": self.outer_scale} if self.layout.has_outer_scale else {}
        return {"data": self.data, "scale": self.raw_scale, **outer}

    def with_equal_parts(self, *parts: Any) -> ScaledArray:
        """This array, from other objects that have its parts' values."""
        array = ScaledArray.of(self.layout, *parts)
        array._guard = self._guard
        return array

    def succeeding(self, old: ScaledArray) -> ScaledArray:
        """This array, as the next version of the old one. If it has that one's scale, a step writes no new guard."""
        new = ScaledArray.of(self.layout, **self.parts())
        is_alike = new._tensor_scale is old._tensor_scale and new.data.dtype == old.data.dtype
        if is_alike and isinstance(old._guard, jax.core.Tracer):
            new._guard = old._guard
        return new

    def _made_tensor_scale(self) -> Any:
        if self._tensor_scale is not _UNMADE:
            return self._tensor_scale
        scale = guard.scale_in(self._guard, guard.MATRIX if self.layout.is_parameter else ())
        if not isinstance(scale, jax.core.Tracer):  # which may belong to a trace that this array outlives
            self._tensor_scale = scale
        return scale

    def _made_guard(self) -> Any:
        if self._guard is not _UNMADE:
            return self._guard
        has_tensor_scale = self.layout.has_tensor_scale
        if not hasattr(self.data, "dtype"):  # shardings or axes that were put together by hand
            return self._tensor_scale if has_tensor_scale else guard.replicated(self._block_scales)
        # A parameter's 8-bit data is not its value, so code that picks the matrices must meet the guard too.
        axes = guard.MATRIX if self.layout.is_parameter and self.data.dtype.itemsize == 1 else ()
        if has_tensor_scale:
            leaf = guard.guard_of(self._tensor_scale, axes)
        else:
            leaf = guard.guard_beside(self._block_scales, axes)
        if not isinstance(leaf, jax.core.Tracer):
            self._guard = leaf
        return leaf

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        names = ["data", self.layout.scale_key, "outer_scale" if self.layout.has_outer_scale else "guard"]
        leaves, layout = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, names), leaves, strict=False)), layout

    def tree_flatten(self) -> tuple[Any, Any]:
        block_scales = () if self.block_size is None else (self._block_scales,)
        return (self.data, *block_scales, self._made_guard()), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: Any) -> Any:
        data, *block_scales, leaf = children
        if isinstance(data, jax.sharding.Sharding | jax.P | None) and inside_autoscale():
            # These are shardings, or their absent layouts, for an array that is plain there. JAX rebuilds such a tree
            # before it matches it to the arrays.
            return data
        scales = (*block_scales, _UNMADE) if layout.has_tensor_scale else block_scales
        array = cls.of(layout, data, *scales)
        array._guard = guard.adopted(leaf)
        return array

    @property
    def block_size(self) -> Any:
        return self.layout.block_size

    @property
    def frozen(self) -> bool:
        """Whether this is a parameter that a train state never changes."""
        return self.layout.frozen

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape(self.data)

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
        return self.layout.format(self.data)

    def __jax_array__(self) -> jax.Array:
        values = scaling.dequantize(*refuse_derivative(checked_parts(self)), layout=self.layout, saturate=True)
        return mark_policy(values, self.layout.policy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype=dtype)

    def astype(self, dtype: Any) -> jax.Array:
        return self.__jax_array__().astype(dtype)

    def item(self) -> float:
        return self.__jax_array__().item()

    def __format__(self, spec: str) -> str:
        return format(self.__jax_array__(), spec) if spec else repr(self)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Sets entries in place, and rounds to nearest. NNX calls this for `variable[...] = value`."""
        values = self.__jax_array__().at[index].set(dequantized(value))
        parts = scaling.quantize(values, self.format, unit_scale.bound_for(values, self.format, self.layout))
        self._assign(self.layout, *map(_placed_like, parts, self.parts().values()))

    def __len__(self) -> int:
        return self.shape[0] if self.ndim else len(self.data)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.__jax_array__())

    def __repr__(self) -> str:
        scale = self.raw_scale if self._guard is _UNMADE or self.block_size else self._guard
        if not hasattr(self.data, "dtype") or not hasattr(scale, "dtype") or scale.dtype in (bool, np.int32):
            return f"ScaledArray(data={self.data!r}, scale={scale!r}, block_size={self.block_size})"
        held = f"shape={self.shape}, data={(self.layout.named_format or self.data).dtype.name}"
        if self.block_size is not None:
            held += f", block_size={self.block_size}"
        if not all(_is_readable(part) for part in (self.data, scale)):
            return f"ScaledArray({held})"
        if self.raw_scale.ndim == 0:
            held += f", scale={float(self.scale):g}"
        values = np.array2string(np.asarray(self), separator=", ", prefix="ScaledArray(", threshold=32)
        return f"ScaledArray({values}, {held})"

    if not TYPE_CHECKING:  # which would accept any attribute

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"A ScaledArray has no attribute {name!r}. Put the code that reads it under st.autoscale, or give "
                "that code st.asarray(tree)."
            )

    __hash__ = None  # type: ignore[assignment]

    # Filled in below.
    __getitem__: Callable[..., jax.Array]


def _is_array_of(x: Any, dtype: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and x.dtype == dtype


def _placed_like(new: jax.Array, old: Any) -> jax.Array:
    is_placed = isinstance(old, jax.Array) and not isinstance(old, jax.core.Tracer) and old.committed
    return jax.device_put(new, old.sharding) if is_placed else new


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return isinstance(x, np.ndarray) or (isinstance(x, jax.Array) and x.is_fully_addressable and not x.is_deleted())


def checked_parts(x: ScaledArray) -> tuple[jax.Array, ...]:
    """The data and scales as JAX arrays, once they are known to fit each other."""
    data, scale, *outer = map(jnp.asarray, x.parts().values())
    format = x.layout.format(data)
    if format.bits == 4 and (data.dtype != np.uint8 or x.layout.named_format is None):
        raise ValueError(f"{format} data is packed into uint8, but this is {data.dtype}. Use st.as_scaled_array.")
    expected = x.layout.block_counts(data) if format.block else data.shape[: scale.ndim]
    if scale.shape != expected:
        raise ValueError(
            f"A ScaledArray with data of shape {data.shape} and block_size={x.block_size} needs a scale of shape "
            f"{expected if x.block_size else ()}, but has {scale.shape}. Was it sliced or reshaped leaf by leaf? "
            "Call st.asarray first."
        )
    is_packed = outer or (format.block and scale.dtype == scaling.BLOCK_SCALE_DTYPE)
    return data, scale if is_packed else scale.astype(jnp.float32), *outer


def checked(x: ScaledArray) -> ScaledArray:
    return x.with_equal_parts(*checked_parts(x))


def is_scaled(x: Any) -> bool:
    """Whether it is a `ScaledArray` that `autoscale` shows as float32. A `Moment` is not one."""
    return type(x) is ScaledArray


def is_quantized(x: Any) -> bool:
    """Whether it is a `ScaledArray` or a packed `Moment`."""
    return isinstance(x, ScaledArray)


def dequantized(x: Any) -> Any:
    """A `ScaledArray`'s values, dequantized to float32. Anything else passes through."""
    return x.__jax_array__() if is_quantized(x) else x


def dequantized_cheaply(x: Any) -> Any:
    """As `dequantized`, for an optimizer's values: they are nowhere near float32's limit, and need no saturating."""
    return scaling.dequantize(*refuse_derivative(checked_parts(x)), layout=x.layout) if is_scaled(x) else x


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(dequantized, operands))


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: function(other, dequantized(self))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(ScaledArray, f"__{_name}__", _on_values(getattr(operator, _name)))
    setattr(ScaledArray, f"__r{_name}__", _reflected(getattr(operator, _name)))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem"):
    setattr(ScaledArray, f"__{_name}__", _on_values(getattr(operator, _name)))
for _type in (float, int, bool):
    setattr(ScaledArray, f"__{_type.__name__}__", _on_values(_type))
