"""Image files, each brought to one size and mode."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import UserError
from ..training.devices import say
from .images import check_size, is_clutter

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # In EXIF.
_SIZE_OF_MIXED = 32


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not is_clutter(path.name)


def walk(folder: Path) -> Iterator[Path]:
    """The files in a folder and below it, in order."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Can't read {error.filename}: {error.strerror}.") from error

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        yield from (Path(parent, name) for name in sorted(names) if not is_clutter(name))


def warn_of_skipped(paths: Sequence[Path], why: str = "not of a known image type") -> None:
    if paths:
        say(f"Skipped {len(paths):,} file{'s' * (len(paths) > 1)} {why}, such as {paths[0]}.")


def common_shape(paths: Sequence[Path], size: int) -> tuple[int, int, int]:
    """The height, width and channels for some files: grey if all are, and without `size`, their own if it is one."""
    sizes, grey = set(), True
    for path in paths:
        with _opened(path) as image:
            grey = grey and Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")
            if not size:
                sizes.add(image.size if image.getexif().get(_ORIENTATION) in _SIDEWAYS else image.size[::-1])
    height, width = sizes.pop() if len(sizes) == 1 else (size or _SIZE_OF_MIXED,) * 2
    return height, width, 1 if grey else 3


def read_images(paths: Sequence[Path], shape: Sequence[int], source: object) -> np.ndarray:
    if shape[2] not in (1, 3):
        raise UserError(f"The model takes {shape[2]} channels, and image files are read with 1 or 3. Use an .npz file.")
    check_size((len(paths), *shape), 1, source, remedy="Lower image_size, or use fewer images.")
    images = np.empty((len(paths), *shape), np.uint8)

    def read(row: int) -> None:
        images[row] = _read_image(paths[row], *shape).reshape(shape)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(read, range(len(paths))))
    return images


def _read_image(path: Path, height: int, width: int, channels: int) -> np.ndarray:
    with _opened(path) as file:
        file.verify()  # Decoding skips a PNG's checksums.
    with _opened(path) as file:
        file.draft(None, (4 * max(height, width),) * 2)  # A large JPEG decodes several times faster at a smaller size.
        image = ImageOps.exif_transpose(file)
        if image.mode == "F" or (image.mode == "I" and file.format == "TIFF"):
            raise UserError(f"{path} has signed or 32-bit pixels, of no fixed range. Save it with 8 or 16 bits.")
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(
            path, formats=[name for name in _FORMATS if name in Image.registered_extensions().values()]
        ) as image:
            yield image
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders raises types of its own.
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"Can't read the image {path}: {cause}. Replace or remove that file.") from error
