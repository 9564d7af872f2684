"""`ScaledArray`: a tensor held as `data * scale`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .formats import Format
from .guard import adopted, guard_for
from .layout import Layout
from .numerics import scaling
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
      * Where `format` says more than the data's type does, only `asarray` can read the parts. 4-bit data has two
        entries in a byte. An unsigned format uses the sign bit for range. E4M3 scales are under an `outer_scale`.

    Operators and indexing widen, and return plain arrays. As a pytree its leaves are `data`, `scale` and a guard
    that has no arithmetic, so use `st.tree`, or call `asarray` first, to compute with a tree that holds one.
    """

    __slots__ = ("_guard", "data", "layout", "outer_scale", "raw_scale")
    __array_priority__ = 1000  # NumPy's operators defer to ours

    def __init__(self, data: Any, scale: Any, block_size: int | tuple[int, int] | None = None) -> None:
        # No checks here: JAX rebuilds pytrees around shardings, axes and other things that aren't arrays.
        self.data = data
        self.scale = scale
        self.outer_scale: Any = None
        self.layout = Layout(block_size)
        self._guard: Any = _UNMADE

    @classmethod
    def of(cls, layout: Layout, data: Any, scale: Any, outer_scale: Any = None) -> ScaledArray:
        """From another one's `layout`, and parts like its own."""
        array = cls(data, scale)
        array.layout, array.outer_scale = layout, outer_scale
        return array

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {"layout": self.layout, **self.parts()}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        slots = state[1]  # a pickle of format 1 has a `block_size` and no layout
        layout = slots["layout"] if "layout" in slots else Layout(slots["block_size"])
        self.data, self.scale, self.outer_scale = slots["data"], slots["scale"], slots.get("outer_scale")
        self.layout = layout._replace(policy=layout.policy or None)  # one of format 2 has False there
        self._guard = _UNMADE

    @property
    def scale(self) -> Any:
        is_e8m0 = self.block_size is not None and _is_array_of(self.raw_scale, scaling.BLOCK_SCALE_DTYPE)
        return self.raw_scale.view(jnp.float8_e8m0fnu) if is_e8m0 else self.raw_scale

    @scale.setter
    def scale(self, scale: Any) -> None:
        self.raw_scale = scale.view(scaling.BLOCK_SCALE_DTYPE) if _is_array_of(scale, jnp.float8_e8m0fnu) else scale

    def parts(self) -> dict[str, Any]:
        outer = {"outer_scale": self.outer_scale} if self.layout.has_outer_scale else {}
        return {"data": self.data, "scale": self.raw_scale, **outer}

    def succeeding(self, old: ScaledArray) -> ScaledArray:
        """This array, as the next version of the old one. A step that passes the guard on has no new one to write."""
        new = ScaledArray.of(self.layout, **self.parts())
        if isinstance(old._guard, jax.core.Tracer) and jnp.shape(old.raw_scale) == jnp.shape(self.raw_scale):
            new._guard = old._guard
        return new

    def _made_guard(self) -> Any:
        """Made on demand, as most arrays inside a trace are never flattened."""
        if self._guard is not _UNMADE:
            return self._guard
        if not hasattr(self.data, "dtype"):  # shardings or axes that were put together by hand
            return _whole(self.raw_scale) if self.block_size else self.raw_scale
        guard = guard_for(self.raw_scale, has_blocks=self.block_size is not None)
        if not isinstance(guard, jax.core.Tracer):  # which may belong to a trace that this array outlives
            self._guard = guard
        return guard

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        names = {"scale": self.layout.scale_key}
        leaves = {**self.parts(), "guard": self._made_guard()}
        return [(jax.tree_util.GetAttrKey(names.get(name, name)), x) for name, x in leaves.items()], self.layout

    def tree_flatten(self) -> tuple[Any, Any]:
        return (*self.parts().values(), self._made_guard()), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: Any) -> Any:
        *parts, guard = children
        if isinstance(parts[0], jax.sharding.Sharding | jax.P | None) and inside_autoscale():
            # These are shardings, or their absent layouts, for an array that is plain there. JAX rebuilds such a tree
            # before it matches it to the arrays.
            return parts[0]
        array = cls.of(layout, *parts)
        array._guard = adopted(guard)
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
        values = scaling.widen(*refuse_derivative(checked_parts(self)), layout=self.layout, saturate=True)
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
        values = self.__jax_array__().at[index].set(widened(value))
        parts = scaling.narrow(values, self.format)
        for (name, old), new in zip(self.parts().items(), parts, strict=True):
            is_placed = isinstance(old, jax.Array) and not isinstance(old, jax.core.Tracer) and old.committed
            setattr(self, name, jax.device_put(new, old.sharding) if is_placed else new)

    def __len__(self) -> int:
        return self.shape[0] if self.ndim else len(self.data)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.__jax_array__())

    def __repr__(self) -> str:
        are_arrays = hasattr(self.data, "dtype") and hasattr(self.raw_scale, "dtype")
        if not are_arrays or self.raw_scale.dtype.kind in "bi":
            return f"ScaledArray(data={self.data!r}, scale={self.scale!r}, block_size={self.block_size})"
        held = f"shape={self.shape}, data={(self.layout.named_format or self.data).dtype.name}"
        if self.block_size is not None:
            held += f", block_size={self.block_size}"
        if not all(_is_readable(part) for part in (self.data, self.raw_scale)):
            return f"ScaledArray({held})"
        if self.raw_scale.ndim == 0:
            held += f", scale={float(self.scale):g}"
        values = np.array2string(np.asarray(self), separator=", ", prefix="ScaledArray(", threshold=32)
        return f"ScaledArray({values}, {held})"

    __hash__ = None  # type: ignore[assignment]

    # Filled in below.
    __getitem__: Callable[..., jax.Array]


def _is_array_of(x: Any, dtype: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and x.dtype == dtype


def _whole(placement: Any) -> Any:
    """A scalar's sharding, beside a block scale's. An axis or the like stays as it is."""
    if isinstance(placement, jax.NamedSharding):
        return placement.update(spec=jax.P())
    return jax.P() if isinstance(placement, jax.P) else placement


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
    return ScaledArray.of(x.layout, *checked_parts(x)).succeeding(x)


def is_scaled(x: Any) -> bool:
    """Whether it is a `ScaledArray` that `autoscale` shows as float32. A `Moment` is not one."""
    return type(x) is ScaledArray


def is_quantized(x: Any) -> bool:
    """Whether it is a `ScaledArray` of either kind."""
    return isinstance(x, ScaledArray)


def widened(x: Any) -> Any:
    return x.__jax_array__() if is_quantized(x) else x


def widened_cheaply(x: Any) -> Any:
    """As `widened`, for an optimizer's values: they are nowhere near float32's limit, and need no saturating."""
    return scaling.widen(*refuse_derivative(checked_parts(x)), layout=x.layout) if is_scaled(x) else x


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
