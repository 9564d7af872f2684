"""Which split a file or a folder is named for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

SPLITS = ("train", "validation", "test")
WORD = re.compile(r"(?<![a-z])(train|test|val|eval|dev)(ing|set|data|id|idation|uation|elopment)?(?![a-z])")


def split_of(name: str) -> str | None:
    """By the first such word in a name such as mnist_train.csv, TrainingSet or dev/part-0.jsonl."""
    word = WORD.search(re.sub("(?<=[a-zA-Z])(?=T[re]|Val|Eval|Set|Data)", " ", name).lower())
    if word is None:
        return None
    return word[1] if word[1] in SPLITS else "validation"


def by_split(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Under the split's name, or under a path's own short name if it has none. What all paths share doesn't count."""
    groups: dict[str, list[Path]] = {}
    for path, name in zip(paths, short_names(paths), strict=True):
        groups.setdefault(split_of(name) or name, []).append(path)
    return groups


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each path from the folder that they share."""
    shared_folder = Path(os.path.commonpath([path.parent.absolute() for path in paths])) if paths else Path()
    return [path.absolute().relative_to(shared_folder).as_posix() for path in paths]
