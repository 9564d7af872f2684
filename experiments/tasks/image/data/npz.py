"""Keras-style .npz files: x_train, y_train, x_test and y_test."""

import tokenize
import zipfile
import zlib
from pathlib import Path

from numpy.lib import format as npy

from ....errors import UserError
from ....processes import say
from .images import Options, Split, check_size

_NAMES = {"x": ("x_{}", "{}_x", "{}_images"), "y": ("y_{}", "{}_y", "{}_labels")}


def read_npz(path: Path, split: str, options: Options) -> Split:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [_find(archive, kind, split) for kind in "xy"]
            for member in members:
                _check_header(archive, member)
            if split == "train":
                _warn_of_unused(archive)
            return _read_split(archive, *members)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, tokenize.TokenError) as error:
        raise UserError(
            f"{path} is truncated, damaged or not an .npz file ({error}). Save it again with numpy.savez."
        ) from error


def _find(archive: zipfile.ZipFile, kind: str, split: str) -> str:
    members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    for pattern in _NAMES[kind]:
        if pattern.format(split) in members:
            return members[pattern.format(split)]
    raise UserError(
        f"{archive.filename} has no array {kind}_{split}; it has {', '.join(list(members)[:8]) or 'none'}. "
        "Save it with the names x_train, y_train, x_test and y_test."
    )


def _warn_of_unused(archive: zipfile.ZipFile) -> None:
    used = {_find(archive, kind, split) for kind in "xy" for split in ("train", "test")}
    if unused := [name.removesuffix(".npy") for name in archive.namelist() if name not in used]:
        say(f"Skipped the other arrays in {archive.filename}: {', '.join(unused[:8])}.")


def _check_header(archive: zipfile.ZipFile, member: str) -> None:
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        stored = archive.getinfo(member).file_size - file.tell()
    source = _source(archive, member)
    if dtype.hasobject:
        raise UserError(f"{source} holds pickled Python objects, which are never loaded. Save it as numbers.")
    size = check_size(shape, dtype.itemsize, source)
    if size != stored:
        raise UserError(f"{source} is truncated or damaged: it has {stored:,} bytes of {size:,}. Save it again.")


def _read_split(archive: zipfile.ZipFile, images: str, labels: str) -> Split:
    with archive.open(images) as images_file, archive.open(labels) as labels_file:
        arrays = [npy.read_array(file, allow_pickle=False) for file in (images_file, labels_file)]
    return Split.of(arrays[0], arrays[1], _source(archive, images), _source(archive, labels))


def _source(archive: zipfile.ZipFile, member: str) -> str:
    return f"{archive.filename} ({member.removesuffix('.npy')})"
