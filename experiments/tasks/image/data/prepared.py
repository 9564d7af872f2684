"""Image-classification sets that tensorflow-datasets has prepared, read as its `data_source`."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ....errors import UserError
from ...readers.download import data_dir
from .images import Options, Split, check_size

INFO = "dataset_info.json"


def find_prepared(name: str) -> Path | None:
    """The folder of `name[/config][:version]`. TFDS's own search goes to the network for a name it doesn't know."""
    if not (match := re.fullmatch(r"(\w+(?:/\w[\w.-]*)?)(?::(\d+\.\d+\.\d+))?", name)):
        return None
    root = data_dir() / match[1]
    found = [path.parent for pattern in ("", "*/") for path in root.glob(f"{pattern}{match[2] or '*'}/{INFO}")]
    found = [path for path in found if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
    if len(configs := sorted({path.parent.name for path in found})) > 1:
        raise UserError(f"{root} holds several configs. Name one: {', '.join(f'{match[1]}/{c}' for c in configs)}.")
    return max(found, key=lambda path: [int(part) for part in path.name.split(".")], default=None)


def read_prepared(folder: Path, split: str, options: Options) -> Split:
    import tensorflow_datasets as tfds  # Slow to import, and most runs don't need it.

    if not any(folder.glob("*.array_record*")):
        raise UserError(
            f"{folder} has no array_record files, the one TFDS format that is read safely without TensorFlow. "
            "Prepare it again with: tfds build NAME --file_format=array_record"
        )
    try:
        builder = tfds.builder_from_directory(folder, file_format="array_record")
        info = builder.info
        keys = info.supervised_keys or ("image", "label")
        test = next((name for name in ("test", "validation") if name in info.splits), None)
        if "train" not in info.splits or test is None or len(keys) != 2 or not all(k in info.features for k in keys):
            raise UserError(
                f"{folder} has the splits {', '.join(info.splits)} and the features {', '.join(info.features)}. "
                "Use a set with train and test (or validation) splits of images and labels."
            )
        split = test if split == "test" else split
        return _read_split(builder, split, keys, f"{folder} ({split})")
    except (UserError, MemoryError):
        raise
    except Exception as error:  # TFDS, protobuf, ArrayRecord and Pillow each raise types of their own.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{folder} is truncated or damaged ({cause}). Prepare or copy it again.") from error


def _read_split(builder: Any, split: str, keys: tuple[str, str], source: str) -> Split:
    count = builder.info.splits[split].num_examples
    examples = builder.as_data_source(split=split)
    first = np.asarray(examples[0][keys[0]])
    check_size((count, *first.shape), first.itemsize, source)
    images, labels = np.empty((count, *first.shape), first.dtype), []
    for start in range(0, count, 1024):
        for index, example in enumerate(examples.__getitems__(range(start, min(start + 1024, count))), start):
            if example[keys[0]].shape != first.shape:
                raise UserError(
                    f"{source} has images of shapes {first.shape} and {example[keys[0]].shape}. Resize them to one."
                )
            images[index] = example[keys[0]]
            labels.append(example[keys[1]])
    return Split.of(images, np.array(labels), source, source)
