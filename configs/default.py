"""A small CNN on the 5,000 MNIST digits that ship with the package. Needs no network."""

from ml_collections import ConfigDict

from scaled_training.configs._base import base_config, name_or_object


def get_config() -> ConfigDict:
    config = base_config(task="image", dataset="mnist_5k", learning_rate=0.1, batch_size=128)
    config.image_size = name_or_object(0)
    config.validation_fraction = 0.1
    config.label_column = name_or_object("")
    config.model = name_or_object("cnn")
    config.model_args = {}
    config.optimizer = name_or_object("sgd")
    config.momentum = 0.9
    config.num_epochs = 5
    config.log_every_steps = 10
    return config.lock()
