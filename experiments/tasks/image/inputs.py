"""What a trained classifier expects of its images. The workdir keeps it, so that the training data may go."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from ...errors import UserError
from ...workdir.files import write_json
from .data.images import ImageData, Split, on_one_scale, size_of

FILE = "images.json"


@dataclasses.dataclass(frozen=True)
class Inputs:
    image_shape: tuple[int, ...]
    class_names: tuple[str, ...]
    pixel_divisor: float
    pixel_range: tuple[float, float]  # The smallest training pixel, and the largest in magnitude.
    bit_depth: int = 0  # The bits that its 16-bit image files used, if that was said.

    @classmethod
    def of(cls, data: ImageData, bit_depth: int) -> "Inputs":
        names = data.train.class_names or tuple(map(str, range(data.num_classes)))
        pixel_range = (float(data.train.images.min()), data.train.largest_pixel())
        return cls(data.image_shape, names, data.pixel_divisor, pixel_range, bit_depth)

    @classmethod
    def load(cls, workdir: Path) -> "Inputs":
        try:
            fields = json.loads((workdir / FILE).read_bytes())
            return cls(**fields | {name: tuple(fields[name]) for name in ("image_shape", "class_names", "pixel_range")})
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(
                f"{workdir / FILE} is damaged. Delete it, and the training data is read instead."
            ) from error

    def save(self, workdir: Path) -> None:
        write_json(workdir / FILE, dataclasses.asdict(self))

    def for_pixels(self, largest: float, source: object) -> "Inputs":
        """With the divisor for other images, whose pixels reach `largest`."""
        lowest, trained = self.pixel_range
        if on_one_scale(largest, trained) and (largest != 255 or self.pixel_divisor == 255):
            return self
        if largest == 255 and lowest >= 0 and trained <= self.pixel_divisor:  # The model saw pixels from 0 to 1.
            return dataclasses.replace(self, pixel_divisor=255.0)
        raise UserError(
            f"Pixels reach {largest:g} in {source}, but the model was trained on pixels from {lowest:g} to "
            f"{trained:g}. Give an .npz file of images on that scale."
        )

    def numbered(self, split: Split) -> Split:
        """`split` with the model's numbers for its classes. Refuses images or labels that the model can't take."""
        if split.images.shape[1:] != self.image_shape:
            raise UserError(
                f"The images in {split.images_source} are {size_of(split.images.shape[1:])}, but the model takes "
                f"{size_of(self.image_shape)}. Resize them, or give them as image files, which are resized for you."
            )
        if split.class_names:
            return split
        # A label that is a number means the folder of that name, if the classes were folders with such names.
        by_name = all(name.isdecimal() for name in self.class_names)
        numbers = {int(name) if by_name else index: index for index, name in enumerate(self.class_names)}
        if unknown := sorted(set(split.labels.tolist()) - numbers.keys()):
            raise UserError(f"{split.labels_source} has the label {unknown[0]}, which the model was not trained on.")
        return dataclasses.replace(split, labels=np.array([numbers[n] for n in split.labels.tolist()], np.int32))
