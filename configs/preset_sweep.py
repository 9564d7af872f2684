"""`shakespeare` in float32, in bfloat16 mixed precision and under each low-precision preset, with three seeds."""

import dataclasses
from collections.abc import Callable

import scaled_training as st
from scaled_training.configs import shakespeare

get_config = shakespeare.get_config

_BFLOAT16 = st.Format("bfloat16")
MIXED_PRECISION = dataclasses.replace(
    st.Policy.of("fp32"), activations=_BFLOAT16, operands=_BFLOAT16, gradient_operands=_BFLOAT16
)


def sweep(add: Callable[..., None]) -> None:
    for seed in range(3):
        for policy in ("none", MIXED_PRECISION, *(name for name in st.Policy.presets() if name != "fp32")):
            add(policy=policy, seed=seed)
