"""Judges a call's errors, finds what causes those that are too large, and tries wider policies until one works."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..core.formats import FLOAT32
from ..core.policy import Policy
from .accuracy import Errors, Limits
from .emulation import Cast, Suspect, cast_of, rounded_to
from .naming import Layer, parameter_at
from .observers import Planned
from .rows import Row
from .trials import Trials

T = TypeVar("T")

_MARGIN = 0.8  # of the limits. A remedy has to work on other batches too.
_FLOAT32_SHAKE = 2.0**-21
_MOST_RETRIED = 3  # layers that are tried one by one in a narrower format. Each try compiles.
_WIDER = {4: ("fp8", "fp16", "fp32"), 8: ("fp16", "fp32"), 16: ("fp32",)}
_STORAGE_FIELDS = ("params", "first_moment", "second_moment", "frozen", "overrides")


@dataclasses.dataclass
class Findings:
    """What is too inaccurate, why, and what mends it. `policy` is None where nothing was found to."""

    limits: Limits
    outputs: list[str]  # the results whose own error is too large
    is_inaccurate: bool
    has_backward_pass: bool
    storage_error: float = 0.0
    noise: list[str] = dataclasses.field(default_factory=list)  # the results that are zero but for rounding
    layers: list[Layer] = dataclasses.field(default_factory=list)
    parameters: list[Layer] = dataclasses.field(default_factory=list)
    casts: list[dict[str, str]] = dataclasses.field(default_factory=list)
    overrides: dict[str, str] = dataclasses.field(default_factory=dict)
    policy: Policy | None = None


class Judge:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._seen, self._policy = trials, trials.programs.seen, trials.programs.policy
        self._limits = Limits.of(self._seen.plan, self._seen.labels)
        labels = self._seen.labels
        smooth = labels.flow.downstream(labels.program.inputs) | labels.derived | labels.gradients
        # One example changes a batch's accuracy by any share of it.
        self._is_stepwise = np.array([node not in smooth for node in trials.programs.nodes], bool)

    def _shaken_all(self, size: float) -> np.ndarray:
        return self._trials.shaken(dict.fromkeys(range(len(self._seen.labels.arguments)), size)).leaves

    @functools.cached_property
    def _is_noise(self) -> np.ndarray:
        """Results that are zero but for float32's own rounding, as the gradient of a bias before a normalization is."""
        return self._trials.errors.is_zero | (self._shaken_all(_FLOAT32_SHAKE) > 0.05)

    @functools.cached_property
    def _sensitivity(self) -> np.ndarray:
        """What rounding the arguments does to each result. It is large for a small sum of large terms."""
        return self._shaken_all(2.0 ** -(self._limits.mantissa_bits + 1))

    def _leaf_excess(self, errors: Errors, limits: Limits, excusing: bool = True) -> np.ndarray:
        allowed = limits.of_leaves(errors)
        if np.any(errors.leaves > _MARGIN * allowed):
            allowed = np.where(self._is_noise, np.inf, np.maximum(allowed, 4 * self._sensitivity if excusing else 0))
        return np.where(self._is_stepwise, 0, np.minimum(errors.leaves, 1e30) / allowed)

    def _excess(self, errors: Errors, limits: Limits, excusing: bool = True) -> float:
        """The largest ratio of an error to its limit."""
        leaves = self._leaf_excess(errors, limits, excusing)
        ratios = [
            (errors.forward / limits.forward, ~errors.is_gradient),
            (errors.gradient / limits.gradient, errors.is_gradient),
        ]
        wholes = [ratio for ratio, group in ratios if ratio <= _MARGIN or not self._is_noise[group].all()]
        return max([*wholes, *leaves, 0.0])

    def findings(self, rows: Sequence[Row], search: bool) -> Findings:
        errors, names = self._trials.errors, self._trials.programs.names
        outputs = [
            name for name, excess in zip(names, self._leaf_excess(errors, self._limits), strict=True) if excess > 1
        ]
        found = Findings(
            self._limits, outputs, self._excess(errors, self._limits) > 1, bool(self._seen.labels.gradients)
        )
        if np.any(errors.leaves > _MARGIN * self._limits.of_leaves(errors)):
            found.noise = list(itertools.compress(names, self._is_noise))
        alarming = sorted((row for row in rows if row.is_alarming), key=lambda row: -row.error)
        culprits = self._culprits() if found.is_inaccurate and search else []
        found.casts = [self._described(cast) for cast in culprits if isinstance(cast, Cast)]
        found.layers = list(
            dict.fromkeys([*(x for x in culprits if isinstance(x, Layer)), *(r.layer for r in alarming)])
        )
        choices = {x.pattern: _wider([row for row in rows if row.layer == x]) for x in found.layers if x.pattern}
        found.overrides = {pattern: names[0] for pattern, names in choices.items()}
        if search and not found.casts and (found.is_inaccurate or choices):
            found.policy, found.overrides = self._remedy(choices)
        elif choices:
            found.policy = self._policy.override(found.overrides)
        self._check_storage(found)
        return found

    def _culprits(self) -> list[Suspect]:
        steps = list(self._seen.plan.program.all_steps())
        layers, casts = (
            (self._seen.layer(step) for step in steps if rounded_to(step)),
            filter(None, map(cast_of, steps)),
        )
        suspects: list[Suspect] = list(dict.fromkeys([*layers, *casts]))
        errors_with = self._trials.with_switches(suspects)
        return _fewest(suspects, lambda on: self._excess(errors_with(on), self._limits))

    def _described(self, cast: Cast) -> dict[str, str]:
        step = next(step for step in self._seen.plan.program.all_steps() if cast_of(step) == cast)
        return {"source": cast.source, "dtype": cast.dtype, "layer": self._seen.layer(step).name}

    def _works(self, policy: Policy) -> bool:
        """By a real run, and by the limits of that policy's own formats."""
        errors = self._trials.under(policy, seen := Planned())
        return self._excess(errors, Limits.of(seen.plan, seen.labels)) <= 1

    def _remedy(self, choices: Mapping[str, Sequence[str]]) -> tuple[Policy | None, dict[str, str]]:
        """The first policy that works, as the culprits widen together and then the whole policy does."""
        tried: list[dict[str, str]] = []
        for level in range(max(map(len, choices.values()), default=0)):
            tried.append({pattern: names[min(level, len(names) - 1)] for pattern, names in choices.items()})
            if self._works(self._policy.override(overrides := tried[-1])):
                for pattern in overrides if level and 1 < len(overrides) <= _MOST_RETRIED else ():
                    narrower = {**overrides, pattern: tried[-2][pattern]}
                    if narrower not in tried and self._works(self._policy.override(narrower)):
                        overrides = narrower
                return self._policy.override(overrides), overrides
        overrides = tried[-1] if tried else {}
        policy = next(filter(self._works, (each.override(overrides) for each in _wider_policies(self._policy))), None)
        return policy, {} if policy is None else overrides

    def _check_storage(self, found: Findings) -> None:
        """The float32 run reads the stored parameters too. What storing them did shows if they are shaken as much."""
        leaves = self._seen.labels.arguments
        shakes = {
            index: 2.0 ** -(leaf.stored.grid.mantissa_bits + 1)
            for index, leaf in enumerate(leaves)
            if leaf.stored and leaf.stored.bits < 32 and leaf.path and not leaf.is_optimizer_state
            if self._policy.at(leaf.path).params != FLOAT32
        }
        if not shakes:
            return
        limits = Limits.of(self._seen.plan, self._seen.labels, filter(None, (leaves[index].stored for index in shakes)))
        errors = self._trials.shaken(shakes)
        found.storage_error = max(errors.forward, errors.gradient)

        def excess(on: Collection[int]) -> float:
            return self._excess(self._trials.shaken({index: shakes[index] for index in on}), limits, excusing=False)

        if self._excess(errors, limits, excusing=False) > 1:
            found.parameters = [parameter_at(leaves[index].path) for index in _fewest(list(shakes), excess)]
            wide = {parameter.pattern: "fp32" for parameter in found.parameters if parameter.pattern}
            found.overrides, found.policy = found.overrides | wide, (found.policy or self._policy).override(wide)


def _fewest(suspects: Sequence[T], excess: Callable[[Collection[T]], float]) -> list[T]:
    """The fewest suspects to switch off for a small excess, given the excess with some of them on. The worst first."""
    if excess(()) > _MARGIN:
        return []
    ranked = sorted(suspects, key=lambda suspect: -excess({suspect}))
    count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: excess(set(ranked[n:])) <= _MARGIN)
    off = ranked[:count]
    for suspect in off[-2::-1]:
        if excess({*ranked} - {*off} | {suspect}) <= _MARGIN:
            off.remove(suspect)
    return off


def _wider(rows: Sequence[Row]) -> Sequence[str]:
    """The presets to try for a layer, in turn."""
    return _WIDER[min([16, *(row.bits for row in rows)])] if all(row.fits_float16 for row in rows) else ("fp32",)


def _wider_policies(policy: Policy) -> Iterator[Policy]:
    """They store as the policy does."""
    if policy.activations != FLOAT32:
        yield dataclasses.replace(policy, activations=FLOAT32)
    for name in _WIDER.get(policy.operands.bits, ()):
        yield dataclasses.replace(Policy.of(name), **{field: getattr(policy, field) for field in _STORAGE_FIELDS})
