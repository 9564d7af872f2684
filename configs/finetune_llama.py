"""Fine-tunes a Llama, Qwen2 or Qwen3 in FP8, and writes it to WORKDIR/model. Needs the `language` extra."""

from ml_collections import ConfigDict

from scaled_training.experiments.config.fields import new_config
from scaled_training.experiments.tasks.language.fields import FINE_TUNING_FIELDS


def get_config() -> ConfigDict:
    # A report needs more memory than training does.
    return new_config(FINE_TUNING_FIELDS, pretrained="HuggingFaceTB/SmolLM2-135M-Instruct", report=False)
