"""Fetches a data set from the Hugging Face Hub."""

import contextlib
import dataclasses
import urllib.parse
from pathlib import Path
from typing import Any

import datasets

from ....errors import Missing, UserError, suggest
from ....workdir.files import read_json, write_json

# `datasets` would infer a type for each column of these, and so turn 007 into 7.0. We read their files ourselves.
_READ_AS_WRITTEN = ("csv", "json")
_HARMLESS_OPTIONS = {"features", "sep", "delimiter", "chunksize"} | {
    field.name for field in dataclasses.fields(datasets.BuilderConfig)
}


def download_splits(name: str, subset: str | None, split: str | None) -> dict[str, list[Path]]:
    """The files of each split of a data set, or of the one named. Offline, those that the last download gave."""
    key = urllib.parse.quote(f"{name}:{subset or ''}:{split or ''}", safe="")
    listing = Path(datasets.config.HF_DATASETS_CACHE, "scaled-training", f"{key}.json")
    try:
        files = _download(name, datasets.load_dataset_builder(name, subset), split)
    except UserError:
        raise
    except Exception as error:  # The client passes on its HTTP library's errors, which share no base with its own.
        files = read_json(listing) or {}
        if not files or not all(Path(path).exists() for paths in files.values() for path in paths):
            raise Missing(
                f"{name!r} is not a file or a folder, and Hugging Face didn't supply a data set of that name:\n"
                f"  {error}\nCheck the name and the connection, and set HF_TOKEN if it is private. "
                "Name a subset as OWNER/NAME:SUBSET:SPLIT."
            ) from error
    with contextlib.suppress(OSError):  # The cache may be read-only.
        listing.parent.mkdir(parents=True, exist_ok=True)
        write_json(listing, files)
    return {each: list(map(Path, paths)) for each, paths in files.items()}


def _download(name: str, builder: Any, split: str | None) -> dict[str, list[str]]:
    if builder.info.builder_name not in _READ_AS_WRITTEN:
        builder.download_and_prepare()
        prepared = _chosen(name, builder.as_dataset(), split)
        return {each: [file["filename"] for file in rows.cache_files] for each, rows in prepared.items()}
    if not builder.config.data_files:  # Offline, `datasets` offers only what it has converted.
        raise ConnectionError("The Hub can't be reached, and the original files have not been downloaded yet.")
    _check_has_no_options(name, builder.config)
    manager, files = datasets.DownloadManager(), {}
    for each, urls in _chosen(name, builder.config.data_files, split).items():
        paths = manager.download(list(urls))
        if builder.info.builder_name == "json":  # A CSV file is known by its name, which extracting would lose.
            paths = manager.iter_files([path if path.endswith(".gz") else manager.extract(path) for path in paths])
        files[str(each)] = list(paths)
    return files


def _chosen(name: str, splits: dict[str, Any], split: str | None) -> dict[str, Any]:
    if split is not None and split not in splits:
        raise UserError(f"{name} has no split {split!r}. {suggest(split, map(str, splits))}")
    return splits if split is None else {split: splits[split]}


def _check_has_no_options(name: str, config: Any) -> None:
    for field in dataclasses.fields(config):
        if field.name not in _HARMLESS_OPTIONS and getattr(config, field.name) != field.default:
            raise UserError(
                f"The card of {name} says to read its files with {field.name}={getattr(config, field.name)!r}, which "
                "a run can't do. Load it with `datasets`, check it, and pass the folder that save_to_disk writes."
            )
