"""Low-precision training for JAX, with no loss scaling."""

from . import nn, nnx, optim, tree
from .core.formats import Format
from .core.moment import asarray
from .core.policy import Policy
from .core.scaled_array import ScaledArray
from .core.sharding import shardings
from .core.storage import as_scaled_array, dynamic_rescale, dynamic_rescale_grad
from .core.tracing.markers import policy_scope
from .reporting import plan, report
from .saving import restore
from .train_state import TrainState
from .transform.autoscale import autoscale, grad, value_and_grad
from .transform.registry import register_rule

scalify = autoscale

__all__ = [
    "Format",
    "Policy",
    "ScaledArray",
    "TrainState",
    "as_scaled_array",
    "asarray",
    "autoscale",
    "dynamic_rescale",
    "dynamic_rescale_grad",
    "grad",
    "nn",
    "nnx",
    "optim",
    "plan",
    "policy_scope",
    "register_rule",
    "report",
    "restore",
    "scalify",
    "shardings",
    "tree",
    "value_and_grad",
]
