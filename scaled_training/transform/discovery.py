"""Finds the policy of a transform that was given none.

It is that of the states and stored parameters among the arguments, or else that of an optimizer that the function
steps. Only a program that has neither gets the default.
"""

from __future__ import annotations

import collections
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from ..core.moment import POLICY_TAG
from ..core.paths import path_of
from ..core.policy import DEFAULT_POLICY, Policy
from ..core.scaled_array import is_scaled
from ..core.storage import is_array, is_state
from ..core.tracing import markers
from .program import Program

Signature = collections.Counter[tuple[str, tuple[int, ...]]]

_marks: dict[str, Policy] = {}
_optimized: weakref.WeakKeyDictionary[Any, tuple[Policy, Signature]] = weakref.WeakKeyDictionary()


def policy_of_state(tree: Any) -> Policy | None:
    """The policy of the train states, optimizer states and stored parameters in a tree."""
    return _only(_policies(tree, seen=set()), "The arguments hold states or parameters")


def _only(policies: Iterable[Policy | None], holders: str) -> Policy | None:
    found = [policy for policy in dict.fromkeys(policies) if policy is not None]
    if len(found) > 1:
        raise ValueError(f"{holders} with different policies, {found}. Choose one with policy=....")
    return found[0] if found else None


def _policies(tree: Any, seen: set[int]) -> Iterator[Policy | None]:
    for node in jax.tree.leaves(tree, is_leaf=_may_hold_one):
        if is_scaled(node):
            yield node.layout.policy
        elif isinstance(node, nnx.Variable):
            yield node.get_metadata().get(POLICY_TAG)
            yield from _policies(node.get_raw_value(), seen)
        elif isinstance(node, nnx.Pytree):
            if id(node) not in seen:  # an NNX graph may have cycles
                seen.add(id(node))
                yield from _policies(list(vars(node).values()), seen)
        elif _names_one(node):
            yield node.policy


def _may_hold_one(x: Any) -> bool:
    return is_scaled(x) or isinstance(x, nnx.Variable | nnx.Pytree) or _names_one(x)


def _names_one(x: Any) -> bool:
    """Such a state speaks for all that it holds."""
    return is_state(x) and isinstance(getattr(x, "policy", None), Policy)


def marked(x: jax.Array, policy: Policy) -> jax.Array:
    """x, a value in an optimizer's update. It tells an enclosing `autoscale` the optimizer's policy."""
    if not markers.inside_autoscale():
        return x
    name = f"scaled_training.optimizer_{hash(policy):x}"
    _marks[name] = policy
    return checkpoint_name(x, name)


def remember_optimizer(key: Callable[..., Any], policy: Policy, params: Any) -> None:
    """Notes which plain parameters an optimizer is for, for as long as `key` lives."""
    if policy.operands != DEFAULT_POLICY.operands and (signature := _signature(params)):
        _optimized[key] = policy, signature


def _signature(tree: Any) -> Signature:
    """The last name and the shape of each plain array."""
    keyed = jax.tree.leaves_with_path(tree, is_leaf=is_scaled)
    arrays = [("/".join(path_of(keys)), x.shape) for keys, x in keyed if is_array(x)]
    return collections.Counter((path.rpartition("/")[2], shape) for path, shape in arrays)


def policy_of_program(program: Program, arguments: Any) -> Policy:
    """The policy of a call whose arguments hold none."""
    names = (step.params.get("name") for step in program.all_steps())
    policy = _only((_marks.get(name) for name in names if isinstance(name, str)), "The function steps optimizers")
    if policy is None and _optimized:
        _warn_if_forgotten(_signature(arguments))
    return policy or DEFAULT_POLICY


def _warn_if_forgotten(arguments: Signature) -> None:
    for policy, parameters in list(_optimized.values()):
        if parameters <= arguments:
            warnings.warn(
                f"This call computes in fp16, as nothing in it names a policy, but an optimizer for parameters like "
                f"its own has {policy!r}. Plain parameters carry no policy: pass policy=... to the transform.",
                stacklevel=5,
            )
            return
