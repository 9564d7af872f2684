"""Names a step for people, and for `Policy.override`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Collection

from ..core.paths import Path, matches
from ..transform.program import Step

_LEAF_NAMES = ("bias", "embedding", "kernel", "scale")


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
        parts = "/".join(step.parameter or step.module).split("/")
        parts = parts[1:] if parts[0] == "params" and len(parts) > 1 else parts
        parts = parts[:-1] if parts[-1] in _LEAF_NAMES and len(parts) > 1 else parts
        return Layer("/".join(parts), _escaped(parts))
    return Layer("/".join(modules) or source_line(step), None)


def direction_of(step: Step) -> str:
    return "backward" if step.place.is_backward else "forward"


def source_line(step: Step) -> str:
    return re.sub(r"(:\d+):\d+", r"\1", os.path.basename(step.source().partition(" (")[0])) or "(unknown line)"


def _escaped(parts: list[str]) -> str:
    return re.sub(r"([*?\[])", r"[\1]", "/".join(parts))
