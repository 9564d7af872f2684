"""The IDX format of MNIST: two zero bytes, a type code, a rank, big-endian sizes, then the values."""

import gzip
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ....errors import UserError
from ...readers.files import opened
from .images import Options, Split, check_size

NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?$", re.IGNORECASE)

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_BEST_GZIP_RATIO = 1032


def read_idx_files(files: Mapping[Path, str], folder: object, split: str, options: Options) -> Split:
    """`files` maps each path to its usual name, which says what it holds."""
    copies: dict[str, list[Path]] = {}
    for path, name in files.items():
        if (match := NAME.search(name.lower())) and (match[1] == "train") == (split == "train"):
            copies.setdefault(match[2], []).append(path)
    for kind, rank in (("images", 3), ("labels", 1)):
        if kind not in copies:
            name = f"{'train' if split == 'train' else 't10k'}-{kind}-idx{rank}-ubyte"
            raise UserError(f"{folder} has IDX files, but no {name}(.gz). Add that file.")
    images, labels = copies["images"], copies["labels"]
    return Split.of(_read_copies(images), _read_copies(labels), images[0], labels[0])


def _read_copies(paths: Sequence[Path]) -> np.ndarray:
    """torchvision and Kaggle leave two copies of each file. Two data sets under one folder look the same by name."""
    array = read_idx(paths[0])
    for path in paths[1:]:
        if not np.array_equal(array, read_idx(path)):
            raise UserError(f"{paths[0]} and {path} hold different data. Give a folder with only one data set in it.")
    return array


def read_idx(path: Path) -> np.ndarray:
    with opened(path) as file:
        magic = file.read(4)
        if len(magic) == 4 and (magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= 4):
            raise UserError(f"{path} is not an IDX file: it starts with {magic!r}. Download or copy it again.")
        if len(magic) < 4 or len(sizes := file.read(4 * magic[3])) < 4 * magic[3]:
            raise UserError(f"{path} is truncated: it ends within its header. Download or copy it again.")
        shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_DTYPES[magic[2]])
        size = check_size(shape, dtype.itemsize, path)
        most = path.stat().st_size * (_BEST_GZIP_RATIO if isinstance(file, gzip.GzipFile) else 1)
        if size > most or len(data := file.read(size)) < size:
            raise UserError(
                f"{path} is truncated: it holds less than the {shape[0]:,} examples ({size:,} bytes) of its header. "
                "Download or copy it again."
            )
        if file.read(1):  # Reading to the end also makes gzip check its checksum.
            raise UserError(
                f"{path} holds more than the {shape[0]:,} examples of its header, so it is damaged. "
                "Download or copy it again."
            )
    return np.frombuffer(data, dtype).reshape(shape)
