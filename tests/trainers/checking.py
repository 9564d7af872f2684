"""What the checks of other people's trainers share. Import it before JAX.

They are not part of `make test`, as each trainer needs an environment of its own: see docs/converting.md.
"""

import os
import re

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", DECOUPLE_GCLOUD="TRUE", HF_HUB_OFFLINE="1")

POLICY = "fp8"


def fp8_products(traced):
    """How many matmuls of a traced step take FP8 operands, once it is lowered for a GPU."""
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return len(re.findall(r"stablehlo\.dot_general.*: \(tensor<[^>]*f8E[^>]*>, tensor<[^>]*f8E", text))


def judge(own, ours):
    """Each run has its training `losses`, its last `evaluation` loss and its `fp8_products`."""
    for name, run in (("their own precision", own), (POLICY, ours)):
        first, last = run["losses"][0], run["losses"][-1]
        print(f"{name}: loss {first:.4f} to {last:.4f}, evaluation {run['evaluation']:.4f}, ", end="")
        print(f"{run['fp8_products']} FP8 products")
    assert own["fp8_products"] == 0 < ours["fp8_products"]
    assert ours["losses"][-1] < 0.9 * ours["losses"][0], "It didn't learn."
    for got, want in [
        (ours["evaluation"], own["evaluation"]),
        *((ours["losses"][i], own["losses"][i]) for i in (0, -1)),
    ]:
        assert abs(got / want - 1) < 0.03
