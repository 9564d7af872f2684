"""What the checks of other people's trainers share. Import it before JAX.

They are not part of `make test`, as each trainer needs an environment of its own: see docs/your-trainer.md.
"""

import os
import re

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", DECOUPLE_GCLOUD="TRUE", HF_HUB_OFFLINE="1")

POLICY = "fp8"


def fp8_matmuls(traced):
    """How many matmuls of a traced step take FP8 operands, once it is lowered for a GPU."""
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return len(re.findall(r"stablehlo\.dot_general.*: \(tensor<[^>]*f8E[^>]*>, tensor<[^>]*f8E", text))


def judge(own, ours):
    """`ours` has runs by name. Each has its training `losses`, its last `evaluation` loss and its `fp8_matmuls`."""
    for name, run in {"their own precision": own, **ours}.items():
        first, last = run["losses"][0], run["losses"][-1]
        print(f"{name}: loss {first:.4f} to {last:.4f}, evaluation {run['evaluation']:.4f}, ", end="")
        print(f"{run['fp8_matmuls']} FP8 matmuls")
    for run in ours.values():
        assert own["fp8_matmuls"] == 0 < run["fp8_matmuls"]
        assert run["losses"][-1] < 0.9 * run["losses"][0], "It didn't learn."
        assert abs(run["evaluation"] / own["evaluation"] - 1) < 0.03
        assert all(abs(got / want - 1) < 0.03 for got, want in zip(run["losses"], own["losses"], strict=True))
