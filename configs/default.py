"""A small CNN on the 5,000 MNIST digits that ship with the package. Needs no network."""

from ml_collections import ConfigDict

from scaled_training.experiments.config.fields import new_config
from scaled_training.experiments.tasks.image.fields import IMAGE_FIELDS


def get_config() -> ConfigDict:
    return new_config(IMAGE_FIELDS)
