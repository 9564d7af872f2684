"""Finds the files of a data set: one file, a folder, a pattern, or a name on the Hugging Face Hub."""

import contextlib
import functools
import glob
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....errors import Missing, UserError
from ....processes import say
from ....workdir.ledger import without_runs_files
from ...readers.download import download
from ...readers.listing import walk
from ...readers.splits import SPLITS, WORD, by_split, short_names, split_of
from ..extra import needing_the_extra

TFDS_NAME = "tiny_shakespeare"

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)((:(?P<subset>[^:]+))?:(?P<split>[^:]+))?")
_DATA_SUFFIX = re.compile(r"(?i)\.(txt|md|jsonl?|ndjson|csv|tsv|parquet|arrow|gz)$")
# What lies beside the data in a repository, or in a folder that `datasets` wrote.
_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e)(\..*)?|(dataset_infos?|dataset_dict|state)\.json|_success|cache-[0-9a-f]{16}.*\.arrow"
)


class Splits(NamedTuple):
    train: list[Path]
    validation: list[Path]  # Empty unless the data set has a split for it.


def training_files(dataset: str, validation: Sequence[Path] = ()) -> Splits:
    """The files of `validation` are not trained on, and take the place of the data set's own held-out split."""
    elsewhere = {path.resolve() for path in validation}
    parts = _parts(dataset)
    train = _choose(dataset, parts, "train")
    files = [path for path in parts[train] if path.resolve() not in elsewhere]
    if not files:
        raise UserError(f"validation_dataset leaves no file to train on in {dataset}. Choose other data.")
    if len(parts) == 1:
        _check_none_is_held_out(dataset, files)
    if validation:
        _say_left_out(dataset, parts, used=[train])
        return Splits(files, list(validation))
    held_out = [name for name in _named(parts, "validation") or _named(parts, "test") if name != train]
    _say_left_out(dataset, parts, used=[train, *held_out[:1]])
    return Splits(files, parts[held_out[0]] if held_out else [])


def held_out_files(dataset: str, *preferred: str) -> list[Path]:
    """All of a data set that has no splits, and otherwise the first of the `preferred` splits that it has."""
    parts = _parts(dataset)
    chosen = _choose(dataset, parts, *preferred)
    _say_left_out(dataset, parts, used=[chosen])
    return parts[chosen]


def _check_none_is_held_out(dataset: str, paths: list[Path]) -> None:
    """Asks about a file such as `test.jsonl`, whose whole name is a held-out split's, beside files of other names."""
    entries = dict.fromkeys(name.partition("/")[0] for name in short_names(paths))
    stems = {entry: re.split(r"\.|-\d", entry.lower())[0] for entry in entries}
    named = [entry for entry, stem in stems.items() if WORD.fullmatch(stem) and split_of(stem) != "train"]
    if 0 < len(named) < len(entries):
        raise UserError(
            f"In {dataset}, {named[0]} is named for testing, and nothing is named for training. To hold it out, "
            "pass it as validation_dataset. To train on it, rename it."
        )


def _choose(dataset: str, parts: dict[str, list[Path]], *preferred: str) -> str:
    if len(parts) == 1:
        return next(iter(parts))
    for split in preferred:
        if len(names := _named(parts, split)) == 1:
            return names[0]
    raise UserError(
        f"{dataset} has the splits {', '.join(parts)}, and none is clearly the one for {preferred[0]}. "
        "Choose files with a pattern, or a split on the Hub with OWNER/NAME:SPLIT."
    )


def _named(parts: dict[str, list[Path]], split: str) -> list[str]:
    return [split] if split in parts else [name for name in parts if split_of(name) == split]


def _say_left_out(dataset: str, parts: dict[str, list[Path]], used: list[str]) -> None:
    if len(parts) > 1:
        left_out = [name for name in parts if name not in used]
        ending = f", and leaving out {', '.join(left_out)}." if left_out else "."
        say(f"{dataset} has splits. Using {' and '.join(used)}{ending}")


def _parts(dataset: str) -> dict[str, list[Path]]:
    """The files of each split, by its name."""
    path = Path(dataset).expanduser()
    if path.is_file():
        return {"train": [path]}
    if dataset == TFDS_NAME:
        files = download(TFDS_NAME, advice="Pass --config.dataset=FILE to train on a text file instead.")
        return {"train": [files["input.txt"]]}
    if splits := _listed_in(path / "dataset_dict.json", "splits"):
        return {name: _saved_files(path / name) for name in splits}
    if files_of_one := _saved_files(path):
        return {"train": files_of_one}
    if path.is_dir():
        return _by_split(dataset, _data_files(walk(path)))
    if path.exists():
        raise UserError(f"The dataset {dataset!r} is not a regular file. Save it to one, as it is read more than once.")
    if matches := _data_files(map(Path, glob.glob(str(path), recursive=True))):
        return _by_split(dataset, matches)
    hub_name = _HUB_NAME.fullmatch(dataset)
    if hub_name and not _DATA_SUFFIX.search(dataset) and not Path(path.parts[0]).is_dir():
        with needing_the_extra("Data sets on the Hub"):
            from ..huggingface.hub import download_splits
        return download_splits(**hub_name.groupdict())
    raise Missing(
        f"The dataset {dataset!r} does not exist. Pass a file, a folder, a pattern in quotes, a Hub name such as "
        f"OWNER/NAME, or {TFDS_NAME}."
    )


def _data_files(paths: Iterable[Path]) -> list[Path]:
    """In order of their names, and without what a run wrote. A file that links lead to by several ways counts once."""
    found: dict[Path, Path] = {}
    saved_in = functools.cache(_saved_files)
    for path in without_runs_files(sorted(paths)):
        is_data = path in saved_in(path.parent) if saved_in(path.parent) else not _NOT_DATA.fullmatch(path.name)
        if path.is_file() and is_data:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _saved_files(folder: Path) -> list[Path]:
    """The data set that `save_to_disk` wrote here, if any. `map` and `shuffle` add files that are no part of it."""
    return [folder / file["filename"] for file in _listed_in(folder / "state.json", "_data_files")]


def _listed_in(path: Path, key: str) -> list[Any]:
    """Empty if the file is absent, or is another program's."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads(path.read_bytes())[key])
    return []


def _by_split(dataset: str, paths: list[Path]) -> dict[str, list[Path]]:
    """Names mark splits only where some say `train` and some name a held-out split. A word alone may be chance."""
    if not paths:
        raise Missing(f"The folder {dataset} holds no data files.")
    parts = by_split(paths)
    if "train" not in parts or not parts.keys() & {"validation", "test"}:
        return {"train": paths}
    if unnamed := [name for name in parts if name not in SPLITS]:
        raise UserError(
            f"Some files in {dataset} are named for training and some for testing, but {unnamed[0]} is named for "
            "neither. Move it, or choose the files with patterns in dataset and validation_dataset."
        )
    return parts
