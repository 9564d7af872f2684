"""Images with 16 bits for each value. Cameras and scanners often fill only the low 8 to 14 of them."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from PIL import ImageFile, ImageOps

from ....errors import UserError

_LEAST_OF_16_BITS = 2**14

# Pillow decodes only the high byte of a colour value. Told the other byte order, it decodes the low one.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Opener = Callable[[], AbstractContextManager[ImageFile.ImageFile]]


def is_deep(image: ImageFile.ImageFile) -> bool:
    """For an image that is not decoded yet."""
    return image.mode.startswith("I") or _packing(image).startswith(("RGB;16", "RGBA;16", "LA;16"))


def deep_values(open_image: Opener) -> tuple[np.ndarray, np.ndarray | None]:
    """The whole values of an image that `is_deep`, and its 8-bit opacity if it has one."""
    with open_image() as image:
        packing = _packing(image)
        high = np.asarray(ImageOps.exif_transpose(image))
    if high.ndim == 2:
        return high, None
    with open_image() as image:
        is_grey = packing.startswith("LA")
        _set_packing(image, "RGBA" if is_grey else packing[:-1] + _OTHER_ORDER[packing[-1]])
        low = np.asarray(ImageOps.exif_transpose(image))
    values = high[..., :3].astype(np.uint16) << 8 | (low[..., 1:2] if is_grey else low[..., :3])
    return values, high[..., 3] if high.shape[2] == 4 else None


def to_bytes(values: np.ndarray, depth: int, source: object) -> np.ndarray:
    """A `depth` of 0 stands for all 16 bits, in a picture that is bright enough to show that it uses them."""
    largest = int(values.max())
    if not depth and largest < _LEAST_OF_16_BITS:
        raise UserError(
            f"{source} is a 16-bit file whose values reach only {largest:,}. Is it dark, or does its camera use fewer "
            "bits? Say how many the files use, such as --config.bit_depth=12 or --config.bit_depth=16."
        )
    if largest >= 2 ** (depth or 16):
        raise UserError(f"{source} has the value {largest:,}, which {depth} bits can't hold. Raise bit_depth.")
    return (values >> ((depth or 16) - 8)).astype(np.uint8)


def _packing(image: ImageFile.ImageFile) -> str:
    """Pillow's name for how the file holds a pixel, such as `RGB;16B`."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _set_packing(image: ImageFile.ImageFile, packing: str) -> None:
    image.tile = [
        tile._replace(args=(packing, *tile.args[1:]) if isinstance(tile.args, tuple) else packing)
        for tile in image.tile
    ]
