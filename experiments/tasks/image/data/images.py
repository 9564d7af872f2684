"""An image data set in memory, and the checks that hold whatever it was read from."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from ....errors import UserError

MAX_BYTES = 8 * 2**30  # Of one array, once it is decompressed.
MAX_CLASSES = 100_000
_LARGEST_NORMALIZED_PIXEL = 10


@dataclasses.dataclass(frozen=True)
class Options:
    """How to read a split: the config's fields, and what a test split must share with the training split."""

    label_column: str | int = ""
    image_size: int = 0
    validation_fraction: float = 0.1
    bit_depth: int = 0
    image_shape: tuple[int, ...] = ()
    class_names: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Split:
    """Images of shape (count, height, width, channels), uint8 where that loses nothing, and int32 labels."""

    images: np.ndarray
    labels: np.ndarray
    images_source: str
    labels_source: str
    class_names: tuple[str, ...] = ()  # Of image files alone.

    @classmethod
    def of(cls, images: np.ndarray, labels: np.ndarray, images_source: object, labels_source: object) -> "Split":
        images, labels = _as_images(images, str(images_source)), _as_labels(labels, str(labels_source))
        if len(images) != len(labels):
            raise UserError(
                f"{images_source} has {len(images):,} images, but {labels_source} has {len(labels):,} labels. "
                "Use images and labels of the same split."
            )
        return cls(images, labels, str(images_source), str(labels_source))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> dict[str, np.ndarray]:
        return {"image": self.images[rows], "label": self.labels[rows]}

    def largest_pixel(self) -> float:
        return 255.0 if self.class_names else max(float(self.images.max()), -float(self.images.min()))


class ImageData:
    """A training and a test split that agree with each other."""

    def __init__(self, train: Split, test: Split) -> None:
        self.train, self.test = train, test
        self.image_shape = train.images.shape[1:]
        self.num_classes = int(train.labels.max()) + 1
        largest, largest_in_test = train.largest_pixel(), test.largest_pixel()
        if test.images.shape[1:] != self.image_shape:
            raise UserError(
                f"The images are {size_of(self.image_shape)} in {train.images_source}, "
                f"but {size_of(test.images.shape[1:])} in {test.images_source}. Use two splits of one data set."
            )
        if train.labels.min() == train.labels.max():
            raise UserError(
                f"Every label in {train.labels_source} is {train.labels[0]}. At least two classes are needed."
            )
        if test.labels.max() >= self.num_classes:
            raise UserError(
                f"{test.labels_source} has the label {test.labels.max()}, but those in {train.labels_source} "
                f"end at {self.num_classes - 1}. Use two splits of one data set."
            )
        if not on_one_scale(largest, largest_in_test):
            raise UserError(
                f"Pixels reach {largest:g} in {train.images_source}, but {largest_in_test:g} in {test.images_source}. "
                "Save both splits on one scale."
            )
        if train.images.dtype == np.uint8 and largest > 1:
            self.pixel_divisor = 255.0
        else:
            self.pixel_divisor = largest if largest > _LARGEST_NORMALIZED_PIXEL else 1.0

    def fingerprint(self) -> str:
        """The same for the same examples in the same order, whatever files held them."""
        digest = hashlib.sha256()
        for array in (self.train.images, self.train.labels, self.test.images, self.test.labels):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()

    def __str__(self) -> str:
        return (
            f"{len(self.train):,} training and {len(self.test):,} test images of {size_of(self.image_shape)}, "
            f"{self.num_classes} classes, pixels divided by {self.pixel_divisor:g}, from {self.train.images_source}"
        )


def on_one_scale(largest: float, other: float) -> bool:
    return max(largest, other) <= 20 * min(largest, other)


def check_size(
    shape: Sequence[int],
    itemsize: int,
    source: object,
    remedy: str = "The file is damaged, or too large to hold in memory: use a part of it.",
) -> int:
    """The bytes of an array that a header describes. Call it before allocating."""
    size = math.prod(shape) * itemsize
    if size > MAX_BYTES:
        raise UserError(
            f"{source} describes an array of {size_of(shape)}, or {size / 2**30:,.1f} GiB, over the limit of "
            f"{MAX_BYTES / 2**30:g} GiB. {remedy}"
        )
    if min(shape, default=1) < 1:
        raise UserError(f"{source} holds no examples. Save it again.")
    return size


def compact(pixels: np.ndarray) -> np.ndarray:
    """uint8 if that holds every value, else float32."""
    with np.errstate(invalid="ignore", over="ignore"):
        as_bytes = pixels.astype(np.uint8, order="C", copy=False)
        if as_bytes is pixels or np.array_equal(as_bytes, pixels):
            return as_bytes
        return pixels.astype(np.float32, order="C", copy=False)


def _as_images(array: np.ndarray, source: str) -> np.ndarray:
    if array.ndim == 2:
        side = math.isqrt(array.shape[1])
        if side * side != array.shape[1] or side == 0:
            raise UserError(
                f"{source} has {array.shape[1]} pixels an image, which is not a square. Check for a missing label or "
                "an extra column. Other shapes need an .npz file of (count, height, width, channels)."
            )
        array = array.reshape(-1, side, side)
    if array.ndim == 3:
        array = array[..., np.newaxis]
    if array.ndim != 4 or array.dtype.kind not in "buif":
        raise UserError(
            f"{source} holds {array.dtype} of shape {array.shape}. Images must be numbers of shape "
            "(count, height, width) or (count, height, width, channels). Are images and labels swapped?"
        )
    if array.shape[1] <= 4 < array.shape[3] and array.shape[1] < array.shape[2]:  # Channels first, as in PyTorch.
        array = array.transpose(0, 2, 3, 1)
    array = compact(array)
    if array.dtype != np.uint8 and not np.isfinite(array).all():
        raise UserError(f"{source} has pixels that are NaN, infinite or beyond float32. Mend or remove those images.")
    return array


def _as_labels(array: np.ndarray, source: str) -> np.ndarray:
    if array.dtype.kind in "buif" and array.ndim == 2:
        if array.shape[1] == 1:
            array = array[:, 0]
        elif ((array == 1).sum(axis=1) == 1).all() and np.count_nonzero(array) == len(array):
            array = array.argmax(axis=1)
    if array.dtype.kind not in "buif" or array.ndim != 1:
        raise UserError(
            f"{source} holds {array.dtype} of shape {array.shape}. Labels must be one whole number for each image, "
            "or one-hot rows. Are images and labels swapped?"
        )
    values = array.astype(np.float64)
    bad = ~((values >= 0) & (values < MAX_CLASSES) & (values == np.floor(values)))
    if bad.any():
        raise UserError(
            f"{source}: the label of example {bad.argmax() + 1} is {values[bad.argmax()]:g}. "
            f"Labels must be whole numbers from 0 to {MAX_CLASSES - 1:,}."
        )
    return array.astype(np.int32)


def size_of(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
