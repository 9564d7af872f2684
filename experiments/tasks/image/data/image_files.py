"""Image files, each brought to one size and mode."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from ....errors import UserError
from ...readers.listing import is_clutter
from .bit_depth import deep_values, is_deep, to_bytes
from .images import check_size

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_SUFFIXES = {*(f".{name.lower()}" for name in _FORMATS), ".jfif", ".jpg", ".pbm", ".pgm", ".tif"}
_ORIENTATION = 0x0112  # In EXIF.
_SIZE_OF_MIXED = 32


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not is_clutter(path.name)


def common_shape(paths: Sequence[Path], size: int) -> tuple[int, int, int]:
    """The height, width and channels for some files: grey if all are, and without `size`, their own if it is one."""
    sizes, grey = set[tuple[int, int]](), True
    for path in paths:
        with _opened(path) as image:
            grey = grey and Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")
            if not size and len(sizes) < 2:
                # Some formats give their size as it is once they are turned, and others as it is stored.
                is_turned = image.getexif().get(_ORIENTATION, 1) != 1
                sizes.add((ImageOps.exif_transpose(image) if is_turned else image).size)
    width, height = sizes.pop() if len(sizes) == 1 else (size or _SIZE_OF_MIXED,) * 2
    return height, width, 1 if grey else 3


def read_images(paths: Sequence[Path], shape: Sequence[int], bit_depth: int, source: object) -> np.ndarray:
    if shape[2] not in (1, 3):
        raise UserError(f"The model takes {shape[2]} channels, and image files are read with 1 or 3. Use an .npz file.")
    check_size((len(paths), *shape), 1, source, remedy="Lower image_size, or use fewer images.")
    images = np.empty((len(paths), *shape), np.uint8)

    def read(row: int) -> None:
        images[row] = _read_image(paths[row], bit_depth, *shape).reshape(shape)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(read, range(len(paths))))
    return images


def _read_image(path: Path, bit_depth: int, height: int, width: int, channels: int) -> np.ndarray:
    with _opened(path) as file:
        file.verify()  # Decoding skips a PNG's checksums.
    with _opened(path) as file:
        if file.mode == "F" or (file.mode == "I" and file.format == "TIFF"):
            raise UserError(f"{path} has signed or 32-bit pixels, of no fixed range. Save it with 8 or 16 bits.")
        if is_deep(file):
            values, opacity = deep_values(lambda: _opened(path))
            image = Image.fromarray(to_bytes(values, bit_depth, path))
            if opacity is not None:
                image.putalpha(Image.fromarray(opacity))
        else:
            file.draft(None, (4 * max(height, width),) * 2)  # A large JPEG decodes faster at a smaller size.
            image = ImageOps.exif_transpose(file)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies on its side.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            yield image
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders raises types of its own.
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"Can't read the image {path}: {cause}. Replace or remove that file.") from error
