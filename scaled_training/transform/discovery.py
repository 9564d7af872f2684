"""Finds the policy of a transform that was given none.

It is that of the states and stored parameters among the arguments, or else of those that the function closes over, or
of an optimizer that it steps.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from ..core.moment import POLICY_TAG
from ..core.policy import DEFAULT_POLICY, Policy
from ..core.scaled_array import is_scaled
from ..core.storage import is_state
from ..core.tracing import markers
from .boundary import Leaf
from .program import Program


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


def policy_of_program(program: Program, arguments: Sequence[Leaf]) -> Policy:
    """The policy of a call whose arguments hold none."""
    marks = (markers.read_policy_mark(step.params.get("name")) for step in program.all_steps())
    if policy := _only(marks, "The function uses optimizers or stored parameters"):
        return policy
    if not any(leaf.stored for leaf in arguments):
        for step in program.pruned().all_steps():
            if step.is_product and step.place.scope is None:
                raise ValueError(
                    f"Nothing tells the precision of the matmul at {step.origin.line()}: plain parameters carry no "
                    'policy. Pass policy= to the transform, as in st.autoscale(fn, policy="auto"). To evaluate a '
                    "model, pass the policy that it trains under."
                )
    return DEFAULT_POLICY
