"""The fields that every language config has. docs/language.md explains them."""

from typing import Any

from ml_collections import ConfigDict, config_dict

from scaled_training.configs._base import base_config


def language_config(*, learning_rate: float, batch_size: int, sequence_length: Any, num_steps: Any) -> ConfigDict:
    """An unlocked config. Add the model's fields, then lock it."""
    config = base_config(
        task="language", dataset="tiny_shakespeare", learning_rate=learning_rate, batch_size=batch_size
    )
    config.text_encoding = "utf-8"
    config.text_field = ""
    config.prompt_field = ""
    config.skip_bad_records = False
    config.validation_dataset = ""
    config.validation_fraction = 0.1
    config.sequence_length = sequence_length

    config.num_steps = num_steps
    config.schedule_steps = 0
    config.warmup_fraction = 0.1
    config.final_learning_rate_fraction = 0.1
    config.b1 = 0.9
    config.b2 = 0.99
    config.weight_decay = 0.1
    config.max_grad_norm = 1.0
    config.dropout_rate = 0.0
    config.remat = False

    config.eval_every_steps = 500
    config.eval_tokens = 0
    config.sample_prompt = ""
    config.sample_tokens = 400
    config.sample_temperature = 0.8
    return config


def fine_tuning_config(pretrained: str, *, learning_rate: float) -> ConfigDict:
    """An unlocked config for a pretrained model. A placeholder is a field that follows the data unless it is set."""
    config = language_config(
        learning_rate=learning_rate,
        batch_size=2,
        sequence_length=config_dict.placeholder(int),
        num_steps=config_dict.placeholder(int),
    )
    config.num_epochs = 1.0
    config.eval_every_steps = config_dict.placeholder(int)
    config.share_history = True
    config.pretrained = pretrained
    config.policy = "fp8"
    config.lora_rank = 0
    config.lora_alpha = 32.0
    config.export = "float32"
    config.export_checkpoint = "last"
    config.log_every_steps = 10
    config.eval_tokens = 8192
    config.sample_tokens = 48
    return config
