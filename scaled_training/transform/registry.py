"""The family of each primitive, by name: JAX doesn't export them all. Every pass reads this table."""

import enum
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive

from . import compat
from .program import Step


class Family(enum.Enum):
    """Primitives that the passes treat alike. The text goes into the operator table."""

    MOVES = "Moves the narrow data and keeps the scale."
    SELECTS = "Picks among true values. Never rounds."
    ARITHMETIC = "Computes in float32, entry by entry."
    SMOOTH = "The same, for a result that may not fit one scale."
    SENSITIVE = "The same, where small entries or small differences decide the result."
    COMPARES = "Compares true values, and gives plain booleans."
    RANKS = "Orders true values."
    REDUCES = "Accumulates in float32."
    BILINEAR = "Multiplies operands in the planned formats, and accumulates in float32."
    CALLS = "Carries scales into the sub-program."
    COLLECTIVES = "Agrees on a scale across devices, then sends narrow data."
    MARKERS = "This library's own annotations."
    WIDE = "Runs on true values, as written."
    CUSTOM = "Added with `register_rule`."


_NAMES = {
    Family.MOVES: "broadcast_in_dim copy device_put dynamic_slice gather layout_constraint name optimization_barrier "
    "pvary reshape reshard rev sharding_constraint slice split squeeze stop_gradient tile transpose unstack",
    Family.SELECTS: "abs clamp concatenate cummax cummin dynamic_update_slice max min neg pad reduce_max reduce_min "
    "reduce_window_max reduce_window_min scatter scatter-max scatter-min select_n stack",
    Family.ARITHMETIC: "add add_any and cbrt convert_element_type div integer_pow iota mul not or reduce_precision "
    "sqrt square sub xor",
    Family.SMOOTH: f"asinh atan cosh erf erfc exp exp2 expm1 logistic sign sinh tanh {compat.NEWER_SMOOTH}",
    Family.SENSITIVE: "acos acosh asin atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type ceil complex conj cos "
    f"digamma erf_inv floor imag lgamma log log1p nextafter pow real rem round rsqrt sin tan {compat.NEWER_SENSITIVE}",
    Family.COMPARES: "eq eq_to ge gt is_finite le le_to lt lt_to ne",
    Family.RANKS: "approx_top_k argmax argmin sort top_k",
    Family.REDUCES: "cumsum reduce_sum reduce_window_sum scatter-add scatter-sub select_and_gather_add "
    "select_and_scatter_add",
    Family.BILINEAR: "conv_general_dilated dot_general ragged_dot_general",
    Family.CALLS: f"cond scan shard_map while {' '.join(compat.CALL_PARAMS)}",
    Family.COLLECTIVES: "all_gather all_gather_invariant all_to_all pbroadcast pmax pmin ppermute psum psum_invariant "
    "reduce_scatter",
    Family.MARKERS: "scaled_training_after scaled_training_behind scaled_training_recompute scaled_training_store",
    Family.WIDE: "cholesky cumlogsumexp cumprod custom_linear_solve debug_callback debug_print eig eigh fft geqrf "
    "householder_product igamma igamma_grad_a igammac io_callback lu polygamma pure_callback qr reduce_prod "
    f"regularized_incomplete_beta scatter-mul svd triangular_solve tridiagonal_solve zeta {compat.NEWER_WIDE}",
}
# A family, or a user's rule.
RULES: dict[str, Family | Callable[..., Any]] = {
    name: family for family, names in _NAMES.items() for name in names.split()
}
UNSUPPORTED_MATMULS = frozenset({"scaled_dot"})
SUMS = frozenset({"add", "add_any", "sub"})


def family_of(step: Step) -> Family | None:
    rule = RULES.get(step.name)
    return Family.CUSTOM if callable(rule) else rule


def register_rule(primitive: Primitive | str, rule: Callable[..., Any]) -> None:
    """Teaches `autoscale` a primitive, or replaces its rule. Functions that are already compiled don't change.

        st.register_rule(roll_p, lambda x, **params: st.ScaledArray(roll_p.bind(x.data, **params), x.scale))

    Args:
      primitive: the primitive, or its name.
      rule: called as `rule(*operands, **params)` when an operand is scaled. Scaled operands are
        `ScaledArray`s with one scale, the others plain. It returns what the primitive does, each result
        as a `ScaledArray` or as its true value.
    """
    name = primitive.name if isinstance(primitive, Primitive) else primitive
    if not isinstance(name, str) or not callable(rule):
        raise TypeError(f"register_rule takes a primitive or its name, then a function; got {primitive!r}, {rule!r}.")
    RULES[name] = rule
