"""Brings a config.json that an earlier release wrote up to date. No other code knows what such a file may lack."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

# For each family of configs: the fields that it always had, by which it is known, and those that it gained later.
# A gained field's value here is the one that does what a run without it did. That need not be today's default.
_GAINED_FIELDS: dict[tuple[str, ...], dict[str, Any]] = {
    ("model_args", "momentum"): {"image_size": 0, "validation_fraction": 0.1, "label_column": ""},
    ("text_encoding",): {"text_field": "", "prompt_field": "", "skip_bad_records": False, "validation_dataset": ""},
    ("text_encoding", "pretrained"): {
        "lora_rank": 0,
        "lora_alpha": 32.0,
        "export": "float32",
        "num_epochs": None,
        "share_history": None,  # It acts as false, and marks the run for `with_earlier_defaults`.
        "export_checkpoint": "last",
    },
}
_FINE_TUNING_RATES = (5e-5, 1e-4)  # The shipped configs'. With LoRA, an earlier run took ten times these.


def migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` as this release would have recorded the same run."""
    config = dict(saved)
    for family, gained in _GAINED_FIELDS.items():
        if all(field in saved for field in family):
            for field, value in gained.items():
                config.setdefault(field, value)
    return config


def with_earlier_defaults(config: ConfigDict, saved: Mapping[str, Any]) -> ConfigDict:
    """Lets the command that began a fine-tune go on with it, though the defaults that it relied on have changed.

    Such a run's `share_history` stays None, even once it is extended. Any other config is returned as it is.
    """
    if saved.get("share_history", True) is not None or "share_history" not in config:
        return config
    config = copy.deepcopy(config)
    config.share_history = None
    if config.sequence_length is None:
        config.sequence_length = saved["sequence_length"]
    if saved["num_epochs"] is None and config.num_epochs == 1:
        config.num_epochs = None
        config.num_steps = saved["num_steps"] if config.num_steps is None else config.num_steps
    had_tenfold_rate = config.lora_rank and math.isclose(saved["learning_rate"], 10 * config.learning_rate)
    if had_tenfold_rate and config.learning_rate in _FINE_TUNING_RATES:
        config.learning_rate = saved["learning_rate"]
    return config
