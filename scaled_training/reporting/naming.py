"""Names a step for people, and for `Policy.override`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Collection

import flax
import optax

from ..core.paths import Path, matches
from ..transform.plan.steps import Operand
from ..transform.program import Step

_LEAF_NAMES = ("bias", "embedding", "kernel", "scale")
_LIBRARIES = tuple(os.path.join(package.__path__[0], "") for package in (flax, optax))


@dataclasses.dataclass(frozen=True)
class Layer:
    """`pattern` is the override that reaches the layer, or None if only a `policy_scope` can."""

    name: str
    pattern: str | None


def layer_of(step: Step, argument_paths: Collection[Path]) -> Layer:
    """By module path, then by parameter, then by source line."""
    # Linen's name stack starts with the root's class, and repeats a module for each method that it calls.
    modules: list[str] = []
    for name in step.place.layer:
        if "." not in name or modules[-1:] != [name.partition(".")[0]]:
            modules.append(name.partition(".")[0])
    for start in range(len(modules)):
        pattern = _escaped(modules[start:])
        if any(matches(pattern, path) for path in argument_paths):
            return Layer("/".join(modules[start:]), pattern)
    if step.parameter or step.module not in ((), ("params",)):
        parts = _below_params(step.parameter or step.module)
        parts = parts[:-1] if parts[-1] in _LEAF_NAMES and len(parts) > 1 else parts
        return Layer("/".join(parts), _escaped(parts))
    return Layer("/".join(modules) or source_line(step), None)


def parameter_at(path: Path) -> Layer:
    parts = _below_params(path)
    return Layer("/".join(parts), _escaped(parts))


def _below_params(path: Path) -> list[str]:
    parts = "/".join(path).split("/")
    return parts[1:] if parts[0] == "params" and len(parts) > 1 else parts


class Namer:
    """`layer_of` for the steps of one program, without matching any paths twice."""

    def __init__(self, argument_paths: Collection[Path]) -> None:
        self._paths = argument_paths
        self._layers: dict[tuple[Path, Path], Layer] = {}

    def __call__(self, step: Step) -> Layer:
        key = step.place.layer, step.parameter or step.module
        if key == ((), ()):
            return layer_of(step, ())
        if key not in self._layers:
            self._layers[key] = layer_of(step, self._paths)
        return self._layers[key]


def direction_of(step: Step) -> str:
    return "backward" if step.place.is_backward else "forward"


def scale_source(operand: Operand) -> str:
    if operand.format.ceiling is None:
        return "none"
    return "bounded" if operand.is_bounded else "measured"


def source_line(step: Step) -> str:
    """The innermost line that is not Flax's or Optax's."""
    stacks = step.origin.frames(32)
    frames = [frame for stack in stacks for frame in reversed(stack.splitlines())]
    own = [frame for frame in frames if not frame.startswith(_LIBRARIES)] or frames or ["(unknown line)"]
    return re.sub(r"(:\d+):\d+", r"\1", os.path.basename(own[0].partition(" (")[0]))


def _escaped(parts: list[str]) -> str:
    return re.sub(r"([*?\[])", r"[\1]", "/".join(parts))
