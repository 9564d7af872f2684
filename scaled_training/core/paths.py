"""Paths of layers and parameters, such as `block_0/mlp/kernel`, and the patterns that match them."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax

Path = tuple[str, ...]


def path_of(keys: Sequence[Any]) -> Path:
    """A pytree key path, without the `value` that Flax's variable and partitioning boxes add."""
    boxes = jax.tree_util.GetAttrKey("value"), jax.tree_util.GetAttrKey("raw_value")
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys if key not in boxes)


def matches(pattern: str, path: Path) -> bool:
    """Whether the pattern's parts, each a glob, match consecutive parts anywhere in the path."""
    return bool(matched_start(pattern, path))


def matched_start(pattern: str, path: Path) -> Path:
    """The path up to the end of the pattern's first match. It is empty if there is none."""
    parts, path = pattern.strip("/").split("/"), tuple("/".join(path).split("/"))
    for start in range(len(path) - len(parts) + 1):
        if all(_part_matches(name, part) for name, part in zip(path[start:], parts, strict=False)):
            return path[: start + len(parts)]
    return ()


def check_patterns(patterns: Iterable[str], paths: Collection[Path], role: str, kind: str) -> None:
    """Raises if a pattern matches none of the paths."""
    for pattern in patterns:
        if not any(matches(pattern, path) for path in paths):
            names = sorted({part for path in paths for part in path})
            close = difflib.get_close_matches(pattern, names) or names[:12]
            raise ValueError(
                f"The {role} {pattern!r} matches no {kind}. Correct or remove it. "
                f"Names that would match include: {', '.join(close) or '(none)'}."
            )


def _part_matches(name: str, part: str) -> bool:
    # Linen names a method other than `__call__` as `module.method`.
    return name == part or fnmatchcase(name, part) or fnmatchcase(name.partition(".")[0], part)
