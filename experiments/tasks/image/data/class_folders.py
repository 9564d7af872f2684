"""Image files in a folder for each class, under `train/` and a test folder, or else split by a fraction."""

import hashlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....errors import UserError
from ...readers.listing import subfolders, walk, warn_of_skipped
from ...readers.splits import split_of
from .image_files import common_shape, is_image, read_images
from .images import Options, Split

Classes = dict[str, list[Path]]


def has_images(folder: Path) -> bool:
    return any(map(is_image, walk(folder)))


def has_class_folders(root: Path) -> bool:
    """Rather than a few pictures beside data of another kind."""
    return len(_image_folders(_unwrapped(root))) > 1


def read_class_folders(root: Path, split: str, options: Options) -> Split:
    inner = _unwrapped(root)
    train, test = _split_folders(inner)
    if split == "train" and test and not train:
        raise UserError(f"{inner} has {test.name}, but no train folder with a folder of images for each class.")
    if not test and options.validation_fraction <= 0:
        raise UserError(f"{inner} has no test folder, so some images must be held out. Raise validation_fraction.")
    folder = (test if split == "test" else None) or train or inner
    classes = _classes(folder)
    used = _flattened(classes)
    if split == "train" and test:
        used += _flattened(_classes(test))
    if split == "train" or options.validation_fraction == 1:
        _account_for(root if split == "train" else folder, used)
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
    return Split(read_images(paths, shape, options.bit_depth, folder), labels, source, source, names)


def _image_folders(folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if has_images(path)]


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves a folder around the data."""
    inner = _image_folders(folder)
    return _unwrapped(inner[0]) if len(inner) == 1 and _image_folders(inner[0]) else folder


def _is_a_split(folder: Path) -> bool:
    return split_of(folder.name) is not None


def _split_folders(root: Path) -> tuple[Path | None, Path | None]:
    """The folders of classes to train and to test on. A folder without subfolders is a class, whatever its name."""
    train = _split_folder(root, "train")
    test = _split_folder(root, "test") or _split_folder(root, "validation")
    others = [path for path in _image_folders(root) if not _is_a_split(path)]
    if others and (train is None) != (test is None):
        lone = train or test
        assert lone
        raise UserError(
            f"Is {lone} a class, like {others[0].name} beside it, or a folder of classes? If it is a class, give it a "
            "name that isn't a split's. If not, give it as the dataset, or call the other split train or test."
        )
    return train and _unwrapped(train), test and _unwrapped(test)


def _split_folder(root: Path, split: str) -> Path | None:
    found = [path for path in subfolders(root) if split_of(path.name) == split and _image_folders(path)]
    if len(found) > 1:
        raise UserError(f"{root} has both {found[0].name} and {found[1].name}. Keep one folder for each split.")
    return found[0] if found else None


def _classes(folder: Path) -> Classes:
    folders = subfolders(folder)
    if all(map(_is_a_split, folders)):
        raise UserError(f"{folder} has no class folders. Put each class's images in a folder named after the class.")
    if all(sum(map(_is_a_split, _image_folders(path))) > 1 for path in folders):
        raise UserError(
            f"Each folder in {folder}, such as {folders[0].name}, has splits of its own. If they are classes, put the "
            "splits above them, as in train/CLASS and test/CLASS. If they are data sets, give one of them."
        )
    classes: Classes = {}
    for path in folders:
        images = list(filter(is_image, walk(path)))
        if not images:
            raise UserError(f"{path} holds no PNG, JPEG or other known type of image. Fill or remove that folder.")
        # macOS spells accents in names otherwise than other systems do.
        classes.setdefault(unicodedata.normalize("NFC", path.name), []).extend(images)
    return classes


def _flattened(classes: Classes) -> list[Path]:
    return [path for paths in classes.values() for path in paths]


def _account_for(root: Path, used: Sequence[Path]) -> None:
    """Refuses a folder that a link puts in two classes or splits, and reports each file in `root` that isn't used."""
    folders: dict[Path, Path] = {}
    for folder in dict.fromkeys(path.parent for path in used):
        if (first := folders.setdefault(folder.resolve(), folder)) != folder:
            raise UserError(f"{first} and {folder} are one folder, so its images would count twice. Remove the link.")
    files = list(walk(root))
    unused = {folder for folder in {path.parent for path in files} if folder.resolve() not in folders}
    warn_of_skipped([path for path in files if not is_image(path)])
    warn_of_skipped(
        [path for path in files if is_image(path) and path.parent in unused], "outside the class folders that are used"
    )


def _part(paths: Sequence[Path], folder: Path, split: str, fraction: float) -> list[Path]:
    """The files' names decide which are held out, so that runs with different seeds are scored on the same ones."""

    def digest(path: Path) -> bytes:
        name = unicodedata.normalize("NFC", path.relative_to(folder).as_posix())
        return hashlib.sha256(name.encode(errors="surrogateescape")).digest()

    held_out = set(sorted(paths, key=digest)[: min(max(1, round(fraction * len(paths))), len(paths) - 1)])
    return [path for path in paths if (path in held_out) == (split == "test")]
