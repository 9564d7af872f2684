"""Image files in a folder for each class, under `train/` and `test/` or `val/`, or else split by a fraction."""

import hashlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from .image_files import common_shape, is_image, read_images, walk, warn_of_skipped
from .images import Options, Split, is_clutter, names_split


def has_images(folder: Path) -> bool:
    return any(map(is_image, walk(folder)))


def read_class_folders(root: Path, split: str, options: Options) -> Split:
    if not isinstance(options.image_size, int) or options.image_size < 0:
        raise UserError(f"image_size is {options.image_size!r}. Set it to the side of a square, in pixels.")
    root = _unwrapped(root)
    train, test = _split_folder(root, "train"), _split_folder(root, "test") or _split_folder(root, "val")
    if split == "train" and test and not train:
        raise UserError(f"{root} has {test.name}, but no train folder with a folder of images for each class.")
    if not test and options.validation_fraction <= 0:
        raise UserError(f"{root} has no test folder, so some images must be held out. Raise validation_fraction.")
    folder = (test if split == "test" else None) or train or root
    classes = _classes(folder, quiet=split == "test" and not test and options.validation_fraction < 1)
    source = str(folder)
    if not test and options.validation_fraction < 1:
        classes = {name: _part(paths, folder, split, options.validation_fraction) for name, paths in classes.items()}
        source += f" ({options.validation_fraction:.4g} of each class is held out)"
    names = options.class_names or tuple(sorted(classes, key=lambda n: (int(n), n) if n.isdecimal() else (np.inf, n)))
    if unknown := sorted(classes.keys() - set(names)):
        raise UserError(
            f"{folder} has the class {unknown[0]}, which is not among those trained on: {', '.join(names[:20])}. "
            "Rename or remove that folder."
        )
    paths = [path for name in names for path in classes.get(name, ())]
    if not paths:
        raise UserError(f"{folder} has one image in each class, which leaves none to test on. Add more.")
    labels = np.repeat(np.arange(len(names), dtype=np.int32), [len(classes.get(name, ())) for name in names])
    shape = options.image_shape or common_shape(paths, options.image_size)
    return Split(read_images(paths, shape, folder), labels, source, source, names)


def _folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name) and path.is_dir())


def _holds_classes(folder: Path) -> bool:
    """Rather than being a class itself, which could be called `train`."""
    return any(map(has_images, _folders(folder)))


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves a folder around the data."""
    inner = [path for path in _folders(folder) if has_images(path)]
    return _unwrapped(inner[0]) if len(inner) == 1 and _holds_classes(inner[0]) else folder


def _split_folder(root: Path, split: str) -> Path | None:
    found = [path for path in _folders(root) if names_split(path.name, split) and _holds_classes(path)]
    if len(found) > 1:
        raise UserError(f"{root} has both {found[0].name} and {found[1].name}. Keep one folder for each split.")
    return _unwrapped(found[0]) if found else None


def _classes(folder: Path, quiet: bool) -> dict[str, list[Path]]:
    files = {path: list(walk(path)) for path in _folders(folder)}
    if all(any(names_split(path.name, split) for split in ("train", "test", "val")) for path in files):
        raise UserError(f"{folder} has no class folders. Put each class's images in a folder named after the class.")
    for path, inside in files.items():
        if not any(map(is_image, inside)):
            raise UserError(f"{path} holds no PNG, JPEG or other known type of image. Fill or remove that folder.")
    if not quiet:
        warn_of_skipped([path for inside in files.values() for path in inside if not is_image(path)])
        warn_of_skipped(sorted(filter(is_image, set(folder.iterdir()) - files.keys())), "in no class's folder")
    classes: dict[str, list[Path]] = {}
    for path, inside in files.items():  # macOS spells accents in names otherwise than other systems do.
        classes.setdefault(unicodedata.normalize("NFC", path.name), []).extend(filter(is_image, inside))
    return classes


def _part(paths: Sequence[Path], folder: Path, split: str, fraction: float) -> list[Path]:
    """The files' names decide which are held out, so that runs with different seeds are scored on the same ones."""

    def digest(path: Path) -> bytes:
        name = unicodedata.normalize("NFC", path.relative_to(folder).as_posix())
        return hashlib.sha256(name.encode(errors="surrogateescape")).digest()

    held_out = set(sorted(paths, key=digest)[: min(max(1, round(fraction * len(paths))), len(paths) - 1)])
    return [path for path in paths if (path in held_out) == (split == "test")]
