"""`report`: runs a function under a policy and in float32, and gathers what both show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from ..core.policy import PolicyLike
from ..transform.autoscale import Transform, resolve
from ..transform.discovery import policy_of_state
from ..transform.plan.work import Work
from .observers import FirstNonFinite
from .planned import plan
from .rows import rows_of
from .search import Judge
from .tabulate import Report
from .trials import Programs, Trials, split


def report(fn: Callable[..., Any], policy: PolicyLike | None = None, *, search: bool = True) -> Callable[..., Report]:
    """Returns a function that runs `fn` as `autoscale` would, and checks its results against float32's.

        print(st.report(jax.value_and_grad(loss_fn), policy="fp8")(state.params, batch))

    Call it outside `jit`. As with `jit`, another call with arguments of the same types compiles nothing.

    Args:
      fn: the function. Give it a gradient to check the backward pass too.
      policy: as for `autoscale`.
      search: if the results are too inaccurate, find the layers that cause it, and try wider policies. That compiles
        the function a few more times.
    """
    requested, latest = resolve(policy), list[Programs]()
    Transform(requested)(fn)  # refuses what isn't a function

    def run(*args: Any, **kwargs: Any) -> Report:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            raise TypeError("st.report needs concrete arguments. Call it outside jit, vmap and grad.")
        arrays, form = split((fn, args, kwargs))
        if not latest or latest[0].form != form:
            named = requested or policy_of_state((args, kwargs))
            latest[:] = [Programs(form, named or plan(fn)(*args, **kwargs).policy)]
        chosen = latest[0].policy
        seen, trials, finder = latest[0].seen, Trials(latest[0], arrays), FirstNonFinite()
        tensors = seen.take()
        if trials.went_non_finite or any(tensor.comparison.non_finite for tensor in tensors):
            trials.under(chosen, finder)
        rows = rows_of(tensors)
        return Report(
            chosen,
            rows,
            dict(zip(latest[0].names, trials.errors.leaves.tolist(), strict=True)),
            trials.errors,
            Judge(trials).findings(rows, search),
            seen.without_rule,
            seen.measurements,
            Work.of(seen.plan.program),
            finder.found[min(finder.found)] if finder.found else None,
        )

    return run
