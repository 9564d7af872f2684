"""From the `dataset` field to the reader for it."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ....errors import Missing, UserError, suggest
from ...readers.download import data_dir, download
from ...readers.listing import walk, warn_of_skipped
from ...readers.splits import by_split
from . import idx, prepared
from .class_folders import has_class_folders, has_images, read_class_folders
from .csv_files import read_csv
from .image_files import is_image
from .images import ImageData, Options, Split
from .npz import read_npz

Reader = Callable[[str, Options], Split]  # Of the split `train` or `test`.

BUNDLED = "mnist_5k"
_DOWNLOADED = ("mnist", "fashion_mnist")
_MAX_DEPTH = 3  # As in data/MNIST/raw/FILE, and Kaggle's folder around each file.
_CSV = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)


def load_images(dataset: str, options: Options | None = None) -> ImageData:
    """The data set of a name or a path."""
    read, options = locate(dataset), options or Options()
    train = read("train", options)
    alike = dataclasses.replace(options, image_shape=train.images.shape[1:], class_names=train.class_names)
    return ImageData(train, read("test", alike))


def load_held_out(dataset: str, options: Options) -> Split:
    """A data set's test split, or all of a CSV file or of class folders that have none."""
    path = Path(dataset).expanduser()
    read = functools.partial(read_csv, path) if _CSV.search(path.name) else locate(dataset)
    return read("test", dataclasses.replace(options, validation_fraction=1))


def locate(dataset: str) -> Reader:
    """Finds a data set without reading it, and returns the function that does.

    The built-in names mean the same in every folder. Any other is a path if there is one, else a prepared TFDS set.
    """
    if dataset == BUNDLED:
        return functools.partial(read_npz, Path(__file__).with_name("mnist_5k.npz"))
    if dataset in _DOWNLOADED:
        folder = prepared.find_prepared(dataset)
        if folder and any(folder.glob("*.array_record*")):
            return functools.partial(prepared.read_prepared, folder)
        fetch = functools.cache(functools.partial(_download, dataset))
        return lambda split, options: idx.read_idx_files(fetch(), dataset, split, options)
    path = Path(dataset).expanduser()
    try:
        if path.is_dir():
            return _locate_in(path)
        if path.exists():
            if _CSV.search(path.name) or idx.NAME.search(path.name):
                raise UserError(f"{path} is one file of a data set. Give the folder with its train and test files.")
            return functools.partial(read_npz, path)
        if folder := prepared.find_prepared(dataset):
            return functools.partial(prepared.read_prepared, folder)
    except OSError as error:
        raise UserError(f"Can't read the dataset {dataset}: {error.strerror}.") from error
    raise Missing(
        f"The dataset {dataset} is not a file, a folder, or a TFDS set prepared in {data_dir()}.\n"
        f"Check the path, or use a built-in name. {suggest(dataset, [BUNDLED, *_DOWNLOADED])}"
    )


def _locate_in(folder: Path) -> Reader:
    if (folder / prepared.INFO).exists() and (folder / "features.json").exists():
        return functools.partial(prepared.read_prepared, folder)
    files = sorted(filter(_holds_arrays, walk(folder, _MAX_DEPTH)), key=lambda path: (len(path.parts), path))
    candidates = list(_array_sets(files, folder))
    if has_class_folders(folder):
        # Lists of names, notes and features often lie among image files. They are rivals only if they hold images.
        if rival := next((found for found in candidates if _holds_images(found)), None):
            raise UserError(
                f"{folder} holds two data sets: folders of image files, and {rival.files[0]}. Which is meant? "
                "Give the path of one of them, or move the other out."
            )
    elif candidates:
        return functools.partial(_read_arrays, candidates[0], folder)
    if has_images(folder):
        return functools.partial(read_class_folders, folder)
    raise UserError(
        f"{folder} holds no data set. Give a folder with a folder of images for each class, a folder of IDX files "
        "(train-images-idx3-ubyte and the other three), a folder with train.csv and test.csv, or an .npz file."
    )


class _ArraySet(NamedTuple):
    """Files that may be a data set, and how to read them."""

    files: list[Path]
    read: Reader


def _holds_arrays(path: Path) -> bool:
    return bool(idx.NAME.search(path.name) or _CSV.search(path.name)) or path.suffix.lower() == ".npz"


def _array_sets(files: Sequence[Path], folder: Path) -> Iterator[_ArraySet]:
    """The likeliest first: the shallowest. Kaggle's Fashion-MNIST has two formats at one depth, and IDX is faster."""
    for depth in sorted({len(path.parts) for path in files}):
        level = [path for path in files if len(path.parts) == depth]
        archives = [path for path in level if path.suffix.lower() == ".npz"]
        tables = [path for path in level if _CSV.search(path.name)]
        if any(idx.NAME.search(path.name) for path in level):
            names = {path: path.name for path in files if idx.NAME.search(path.name)}
            yield _ArraySet(list(names), functools.partial(idx.read_idx_files, names, folder))
        is_last_hope = not archives and depth == len(files[-1].parts)
        if len(tables) > 1 or (tables and is_last_hope):
            pair = [*_tables_of(tables, "train"), *_tables_of(tables, "test")]
            yield _ArraySet(pair or tables, functools.partial(_read_table, tables, folder))
        for archive in archives:
            yield _ArraySet([archive], functools.partial(read_npz, archive))


def _holds_images(found: _ArraySet) -> bool:
    try:
        return min(found.read("train", Options()).images.shape[1:3]) > 1
    except UserError:
        return False


def _read_arrays(found: _ArraySet, folder: Path, split: str, options: Options) -> Split:
    unused = [path for path in walk(folder) if (_holds_arrays(path) or is_image(path)) and path not in found.files]
    first = found.files[0]
    if first.suffix.lower() == ".npz" and any(_is_alike(path, first) for path in unused):
        raise UserError(f"{folder} holds several .npz files. Give the path of one, such as {first}.")
    result = found.read(split, options)
    if split == "train":
        warn_of_skipped(unused, f"beside the data set of {first.name}")
    return result


def _is_alike(path: Path, other: Path) -> bool:
    return path.suffix.lower() == other.suffix.lower() and len(path.parts) == len(other.parts)


def _tables_of(paths: Sequence[Path], split: str) -> list[Path]:
    groups = by_split(paths)
    return groups.get(split) or (groups.get("validation", []) if split == "test" else [])


def _read_table(paths: Sequence[Path], folder: Path, split: str, options: Options) -> Split:
    if len(found := _tables_of(paths, split)) != 1:
        listed = ", ".join(str(path.relative_to(folder)) for path in (found or paths)[:6])
        raise UserError(f"{folder} needs exactly one CSV file with '{split}' in its name. It has {listed}.")
    return read_csv(found[0], split, options)


def _download(name: str) -> dict[Path, str]:
    folder = f"./{name}" if Path(name).is_dir() else "FOLDER"
    advice = (
        f"Either read the IDX files from disk, with --config.dataset={folder}, or train on the 5,000 MNIST digits "
        f"that ship with the package, with --config.dataset={BUNDLED} (configs/default.py)."
    )
    return {path: filename for filename, path in download(name, advice).items()}
