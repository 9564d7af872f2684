"""`autoscale`, `value_and_grad` and `grad`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.paths import Path, path_of
from ..core.policy import Policy, PolicyLike
from ..core.storage import asarray
from ..core.tracing import markers, narrowing
from ..core.tracing.views import frozen_paths
from .boundary import Arguments, Leaf
from .discovery import policy_of_program, policy_of_state
from .emit import emit
from .label import Labels
from .nnx_objects import call_with_objects, has_objects
from .observer import Observer
from .plan import make_plan
from .plan.work import Work
from .tagging import tagged
from .trace import trace

_MOST_OUT_OF_REACH = 0.25  # of the matmul work


@dataclasses.dataclass(frozen=True)
class Transform:
    """Traces a function in float32, labels the trace, plans it under a policy, and emits the plan."""

    policy: Policy | None
    strict: bool = False
    plain_results: bool = False
    observer: Observer = dataclasses.field(default_factory=Observer)
    differentiated: tuple[int, ...] = ()
    emit: Callable[..., list[Any]] = emit

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(fn):
            raise TypeError(f"Expected a function to transform, but got {fn!r}. Name a policy as policy=....")
        if has_objects(fn):  # an NNX model, which a call may change
            return functools.partial(self(lambda model, *args, **kwargs: model(*args, **kwargs)), fn)

        @functools.wraps(fn, updated=())
        def transformed(*args: Any, **kwargs: Any) -> Any:
            call = jax.named_scope(markers.STRICT_SCOPE)(fn) if self.strict else fn
            policy = self.policy or policy_of_state((args, kwargs))
            if markers.inside_autoscale():
                return _call_nested(call, policy, args, kwargs)
            run = functools.partial(self._run, policy)
            if has_objects((args, kwargs)):  # their variables come first, as a state
                shifted = [i + (i >= 0) for i in self.differentiated]
                return call_with_objects(functools.partial(run, shifted), call, args, kwargs)
            return run(self.differentiated, call, args, kwargs)

        return transformed

    def _run(self, policy: Policy | None, differentiated: Sequence[int], fn: Any, args: Any, kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs, differentiated)
        requests = narrowing.Requests()
        traced = trace(requests.recording(fn), arguments)
        program, results = traced.program, traced.results
        policy = policy or policy_of_program(program, arguments.leaves)
        taps = self.observer.taps(program)
        program.outputs = program.outputs + taps
        labels = Labels(program, arguments.leaves, results.leaves + [Leaf((), None, None)] * len(taps), policy)
        plan = make_plan(labels, self.plain_results)
        self.observer.planned(plan, labels)
        if policy.operands.bits <= 8 and not self.observer.is_reporting:
            _warn_of_kernels(Work.of(plan.program))
        arrays = self.emit(plan, labels, arguments.arrays, traced.constants, self.observer)
        self.observer.tapped(arrays[len(results.leaves) :])
        return requests.honoured(results.rebuild(arrays))


def _warn_of_kernels(work: Work) -> None:
    share = work.kernel_share
    if share is not None and share > _MOST_OUT_OF_REACH:
        largest = max(work.kernels, key=work.kernels.__getitem__)
        warnings.warn(
            f"{share:.0%} of the matmul work is inside kernels that run as written, so it doesn't get 8 bits. The "
            f"largest is {largest.name} at {largest.origin.line()}. st.plan lists them. Use XLA's own operation in a "
            "kernel's place, such as jax.lax.ragged_dot, to have it quantized.",
            stacklevel=4,
        )


def _call_nested(fn: Callable[..., Any], policy: Policy | None, args: Any, kwargs: Any) -> Any:
    """Inside another `autoscale` there is one plan, the outer one, and this call is a scope of it."""
    if not has_objects((args, kwargs)):
        args, kwargs = asarray((args, kwargs))
    return (fn if policy is None else markers.default_scope(policy)(fn))(*args, **kwargs)


def resolve(policy: PolicyLike | None) -> Policy | None:
    return None if policy is None else Policy.of(policy)


def autoscale(fn: Callable[..., Any] | None = None, policy: PolicyLike | None = None, *, strict: bool = False) -> Any:
    """Runs a float32 function in low precision, carrying a scale with each value.

        @jax.jit
        @st.autoscale(policy="fp8")
        def train_step(state, batch):
            loss, grads = jax.value_and_grad(loss_fn)(state.params, batch)
            return state.apply_gradients(grads=grads), loss

    `fn` sees each `ScaledArray` as a float32 array. Arguments that aren't arrays are static. State comes back held
    as it was given, and results beside a state are plain. Without one, float32 results that depend on scaled values are
    `ScaledArray`s, scalars aside.

    Args:
      fn: the function. Without it, this returns a decorator.
      policy: a `Policy` or a preset's name. By default that of the states and stored parameters among the
        arguments, of an enclosing `autoscale`, of stored parameters that `fn` closes over, or of an optimizer
        that it steps. With none of these, a function that has matmuls needs a policy, unless an argument is a
        `ScaledArray`: then it is `"fp16"`.
      strict: raise at a primitive that has no rule, rather than run it as written.
    """
    transform = Transform(resolve(policy), strict)
    return transform if fn is None else transform(fn)


def value_and_grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    policy: PolicyLike | None = None,
    strict: bool = False,
) -> Callable[..., Any]:
    """`jax.value_and_grad` under `autoscale`. The value, aux and gradients come back as plain arrays.

    Given NNX objects, it is `nnx.value_and_grad`.
    """

    # NNX also takes `DiffState`s.
    positions = tuple(getattr(x, "argnum", x) for x in (argnums if isinstance(argnums, Sequence) else [argnums]))

    @functools.wraps(fn, updated=())
    def differentiate(*args: Any, **kwargs: Any) -> Any:
        transform: Any = nnx.value_and_grad if has_objects((args, kwargs)) else jax.value_and_grad
        frozen = [frozen_paths(args[i]) for i in positions if -len(args) <= i < len(args)]
        value, grads = transform(tagged(fn), argnums=argnums, has_aux=has_aux)(*args, **kwargs)
        if not any(frozen):
            return value, grads
        return value, tuple(map(_without, grads, frozen)) if isinstance(argnums, Sequence) else _without(grads, *frozen)

    return Transform(resolve(policy), strict, plain_results=True, differentiated=positions)(differentiate)


def _without(grads: Any, frozen: set[Path]) -> Any:
    """Zeros for frozen parameters. The plan then leaves out all that their gradients would need."""
    return jax.tree.map_with_path(lambda keys, x: jnp.zeros_like(x) if path_of(keys) in frozen else x, grads)


def grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    policy: PolicyLike | None = None,
    strict: bool = False,
) -> Callable[..., Any]:
    """`jax.grad` under `autoscale`. Gradients and aux come back as plain arrays."""
    differentiate = value_and_grad(fn, argnums, has_aux, policy=policy, strict=strict)

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = differentiate(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient
