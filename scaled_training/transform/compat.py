"""The one file that knows how JAX 0.10 and 0.12 differ."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

# Primitives that only call a sub-program, and the parameter that holds it. 0.12 calls `closed_call` `eval_jaxpr`.
CALL_PARAMS = {
    "jit": ("jaxpr",),
    "call": ("call_jaxpr",),
    "closed_call": ("call_jaxpr",),
    "eval_jaxpr": ("call_jaxpr", "jaxpr"),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "custom_vmap_call": ("call",),
    "composite": ("call_jaxpr", "jaxpr"),
    "linear_call": ("callee",),
    "remat2": ("jaxpr",),
    "remat_opt": ("fwd_jaxpr",),
}
# These also give XLA a hint about their sub-program, so they stay around that.
ANNOTATING_CALLS = ("compute_on", "xla_metadata_call")

# Primitives that only 0.12 has. `call_hi_primitive` holds `ldexp` and `frexp`.
NEWER_SMOOTH = "atanpi exp2m1 fma fmuladd one_minus_square polynomial"
NEWER_SENSITIVE = "acospi asinpi atan2pi cospi log2 log2p1 sinpi tanpi"
NEWER_WIDE = "call_hi_primitive"

# A CPU's compiler options for a program that runs once on little data, and takes longer to optimize than to run.
RUN_ONCE: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):  # later releases have only the slower emitters
    RUN_ONCE["xla_cpu_use_fusion_emitters"] = False


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. 0.12 has one class for both kinds."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)
