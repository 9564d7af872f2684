"""All that the passes know about each primitive: its family and its traits.

Primitives go by name, as JAX doesn't export them all. A new primitive, unless it calls a sub-program, needs only an
entry in `_FAMILIES`, and one in `_TRAITS` for each trait that it has.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.extend.core import Primitive
from scipy import special

from . import compat


class Family(enum.Enum):
    """Primitives that the passes treat alike. The text goes into the operator table."""

    MOVES = "Moves quantized data, and keeps its scale."
    SELECTS = "Picks among dequantized values."
    ARITHMETIC = "Computes in float32, entry by entry."
    SMOOTH = "The same, for a result that may not fit one scale."
    SENSITIVE = "The same, where small entries or small differences decide the result."
    COMPARES = "Compares dequantized values."
    RANKS = "Orders dequantized values."
    REDUCES = "Accumulates in float32."
    BILINEAR = "Multiplies quantized operands, and accumulates in float32."
    CALLS = "Carries scales into the sub-program."
    COLLECTIVES = "Agrees on a scale across devices, then sends 16-bit data."
    MARKERS = "This library's own annotations."
    WIDE = "Runs as written, on dequantized values."
    CUSTOM = "Added with `register_rule`."


class Trait(enum.Flag):
    """What sets a primitive apart within its family."""

    NONE = 0

    # Moves and selections
    SLICES = enum.auto()  # its results are parts of its first operand
    LOOKS_UP = enum.auto()  # and indices choose those parts, as in an embedding
    RESHAPES = enum.auto()  # it puts the entries in another shape or order
    CASTS = enum.auto()  # it may round to another type
    PAIRS = enum.auto()  # it takes any number of arrays, and has a result for each
    TRANSFERS = enum.auto()  # it may move an array to another kind of memory
    JOINS = enum.auto()  # it puts its operands side by side
    CHOOSES = enum.auto()  # it takes each entry from one of its operands

    # Arithmetic
    ADDS = enum.auto()  # it adds or subtracts two operands
    SUBTRACTS = enum.auto()
    NEGATES = enum.auto()
    MULTIPLIES = enum.auto()
    DIVIDES = enum.auto()
    POWER = enum.auto()  # its exponent is the parameter `y`
    ROOT = enum.auto()  # it is steep near zero
    EXPONENTIAL = enum.auto()
    PERIODIC = enum.auto()
    READS_BITS = enum.auto()  # its result depends on its operand's type, and not only on the values

    # Comparisons and reductions
    EQUALS = enum.auto()  # one bit's difference changes its result
    FINDS_NON_FINITE = enum.auto()
    REORDERS = enum.auto()  # it returns values, and not only their places
    TOTALS = enum.auto()  # it sums along an axis, as a softmax does
    NORMALIZES = enum.auto()  # it has a softmax's exponential and sum inside it
    SUMS_DEVICES = enum.auto()

    # Matmuls
    CONVOLVES = enum.auto()
    RAGGED = enum.auto()  # group sizes follow its two factors
    UNSUPPORTED_PRODUCT = enum.auto()  # it has no rule, and is reported whatever it reads
    KERNEL = enum.auto()  # it may hide matmuls, which then run as written
    ATTENDS = enum.auto()  # it is cuDNN's fused attention

    # Cost
    UNFUSED = enum.auto()  # XLA doesn't compute it inside the kernel that reads it, so recomputing it isn't free


_FAMILIES = {
    Family.MOVES: """
        broadcast_in_dim copy device_put dynamic_slice gather layout_constraint name optimization_barrier pvary reshape
        reshard rev sharding_constraint slice split squeeze stop_gradient tile transpose unstack
    """,
    Family.SELECTS: """
        abs clamp concatenate cummax cummin dynamic_update_slice max min neg pad reduce_max reduce_min reduce_window_max
        reduce_window_min scatter scatter-max scatter-min select_n stack
    """,
    Family.ARITHMETIC: """
        add add_any and cbrt convert_element_type div integer_pow iota mul not or reduce_precision sqrt square sub xor
    """,
    Family.SMOOTH: f"asinh atan cosh erf erfc exp exp2 expm1 logistic sign sinh tanh {compat.NEWER_SMOOTH}",
    Family.SENSITIVE: f"""
        acos acosh asin atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type ceil complex conj cos digamma erf_inv
        floor imag lgamma log log1p nextafter pow real rem round rsqrt sin tan {compat.NEWER_SENSITIVE}
    """,
    Family.COMPARES: "eq eq_to ge gt is_finite le le_to lt lt_to ne",
    Family.RANKS: "approx_top_k argmax argmin sort top_k",
    Family.REDUCES: """
        cumsum reduce_sum reduce_window_sum scatter-add scatter-sub select_and_gather_add select_and_scatter_add
    """,
    Family.BILINEAR: "conv_general_dilated dot_general ragged_dot_general",
    Family.CALLS: f"cond scan shard_map while {' '.join([*compat.ANNOTATING_CALLS, *compat.CALL_PARAMS])}",
    Family.COLLECTIVES: """
        all_gather all_gather_invariant all_to_all pbroadcast pmax pmin ppermute psum psum_invariant reduce_scatter
    """,
    Family.MARKERS: "scaled_training_wait_for scaled_training_recompute scaled_training_store",
    Family.WIDE: f"""
        cholesky cumlogsumexp cumprod custom_linear_solve debug_callback debug_print eig eigh fft geqrf
        householder_product igamma igamma_grad_a igammac io_callback lu polygamma pure_callback qr reduce_prod
        regularized_incomplete_beta scatter-mul svd triangular_solve tridiagonal_solve zeta {compat.NEWER_WIDE}
    """,
}

_ATTENTION = "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper"
_TRAITS = {
    Trait.SLICES: "dynamic_slice gather slice split unstack",
    Trait.LOOKS_UP: "gather",
    Trait.RESHAPES: "broadcast_in_dim reshape rev squeeze tile transpose",
    Trait.CASTS: "convert_element_type reduce_precision",
    Trait.PAIRS: "device_put optimization_barrier",
    Trait.TRANSFERS: "device_put",
    Trait.JOINS: "concatenate pad stack",
    Trait.CHOOSES: "select_n",
    Trait.ADDS: "add add_any sub",
    Trait.SUBTRACTS: "sub",
    Trait.NEGATES: "neg",
    Trait.MULTIPLIES: "mul",
    Trait.DIVIDES: "div",
    Trait.POWER: "integer_pow",
    Trait.ROOT: "cbrt sqrt",
    Trait.EXPONENTIAL: "exp exp2",
    Trait.PERIODIC: "cos cospi sin sinpi tan tanpi",
    Trait.READS_BITS: "bitcast_convert_type nextafter",
    Trait.EQUALS: "eq ne",
    Trait.FINDS_NON_FINITE: "is_finite",
    Trait.REORDERS: "sort top_k",
    Trait.TOTALS: "cumsum reduce_sum",
    Trait.NORMALIZES: "cumlogsumexp",
    Trait.SUMS_DEVICES: "psum psum_invariant reduce_scatter",
    Trait.CONVOLVES: "conv_general_dilated",
    Trait.RAGGED: "ragged_dot_general",
    Trait.UNSUPPORTED_PRODUCT: "scaled_dot",
    Trait.KERNEL: f"""
        call_exported ffi_call pallas_call scaled_dot scaled_matmul_wrapper triton_kernel_call {_ATTENTION}
    """,
    Trait.ATTENDS: _ATTENTION,
    Trait.UNFUSED: """
        cummax cummin device_put gather optimization_barrier reduce_max reduce_min reduce_window_max reduce_window_min
        scatter scatter-max scatter-min
    """,
}


# How an entrywise primitive grows: the same function in NumPy, from which a bound is worked out. It must be monotone in
# each operand, or have one operand and be monotone on either side of zero. No bound passes through other primitives.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.minimum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "div": np.divide,
    "eq": np.equal,
    "erf": special.erf,
    "erfc": special.erfc,
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log1p": np.log1p,
    "logistic": special.expit,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "one_minus_square": lambda x: 1 - x * x,
    "or": np.maximum,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}


def _fills_with_no_number(params: Mapping[str, Any], dtype: Any) -> bool:
    """Zero, infinity and NaN are the same under any scale."""
    fill = params["fill_value"]
    return not fill or not math.isfinite(fill)


def _keeps_type(params: Mapping[str, Any], dtype: Any) -> bool:
    return params["new_dtype"] == dtype and params["sharding"] is None


def _keeps_float32(params: Mapping[str, Any], dtype: Any) -> bool:
    """`jax.checkpoint` puts such a step on what it saves."""
    return params["exponent_bits"] >= 8 and params["mantissa_bits"] >= 23


# Moves and casts that leave values as they are only under a condition, on their parameters and their operand's type.
_KEEPS_VALUES_IF = {
    "gather": _fills_with_no_number,
    "convert_element_type": _keeps_type,
    "reduce_precision": _keeps_float32,
}


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known about a primitive. One without a family has no rule."""

    family: Family | None = None
    traits: Trait = Trait.NONE
    keeps_values_if: Callable[[Mapping[str, Any], Any], bool] | None = None
    function: Callable[..., Any] | None = None
    custom_rule: Callable[..., Any] | None = None

    @functools.cached_property
    def trait_bits(self) -> int:
        return self.traits.value


def _built_in() -> dict[str, Facts]:
    table = {}
    for family, names in _FAMILIES.items():
        for name in names.split():
            table[name] = Facts(family, keeps_values_if=_KEEPS_VALUES_IF.get(name), function=_FUNCTIONS.get(name))
    for trait, names in _TRAITS.items():
        for name in names.split():
            facts = table.get(name, _UNKNOWN)
            table[name] = dataclasses.replace(facts, traits=facts.traits | trait)
    return table


_UNKNOWN = Facts()
RULES = _built_in()


def facts_of(name: str) -> Facts:
    return RULES.get(name, _UNKNOWN)


def register_rule(primitive: Primitive | str, rule: Callable[..., Any]) -> None:
    """Teaches `autoscale` a primitive, or replaces its rule. Functions that are already compiled don't change.

        st.register_rule(roll_p, lambda x, **params: st.ScaledArray(roll_p.bind(x.data, **params), x.scale))

    Args:
      primitive: the primitive, or its name.
      rule: called as `rule(*operands, **params)` when an operand is scaled. Scaled operands are
        `ScaledArray`s with one scale, the others plain. It returns what the primitive does, each result
        as a `ScaledArray` or as a plain array.
    """
    name = primitive.name if isinstance(primitive, Primitive) else primitive
    if not isinstance(name, str) or not callable(rule):
        raise TypeError(f"register_rule takes a primitive or its name, then a function; got {primitive!r}, {rule!r}.")
    RULES[name] = dataclasses.replace(facts_of(name), family=Family.CUSTOM, custom_rule=rule)
