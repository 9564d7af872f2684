"""The default config in plain float32, and under each low-precision preset."""

from collections.abc import Callable

from scaled_training.configs import default

get_config = default.get_config


def sweep(add: Callable[..., None]) -> None:
    for policy in ("none", "bf16", "fp16", "fp8", "mxfp8"):
        add(policy=policy)
