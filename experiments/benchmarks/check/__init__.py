"""Says whether this device trains rightly under each preset, and how fast. It needs only JAX, Flax and Optax."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import scaled_training as st

from .. import tables
from ..contenders import POLICIES
from ..workloads import check_workloads
from . import speed
from .correctness import CHECKS, Check

_SPEED_COLUMNS = {
    "step_ms": "measured ms",
    "modelled_ms": "modelled ms",
    "time": "measured ratio",
    "modelled": "modelled ratio",
    "peak_mb": "peak MB",
    "memory": "memory ratio",
}
_ON_A_SMALL_MODEL = ("flax-fp8", "auto", "bf16", "fp8", "int8")
# No contender is started after this, so that the whole check ends within ten minutes.
_SECONDS_TO_START_IN = 8 * 60


def run(contenders: Sequence[str], path: Path) -> bool:
    """Prints the results as they come, and writes them to `path` as JSON. Returns whether every check passed."""
    start, device = time.monotonic(), jax.local_devices()[0]
    print(f"jax {jax.__version__} on {device.device_kind}")
    print(f"auto is {st.Policy.auto()!r}, whose fastest operands are {st.Policy.auto().operands}.")
    checks = _print_checks([name for name in contenders if name in POLICIES])

    timings, rates, workloads = [], speed.rates_of(device), check_workloads(device.platform)
    # The small model goes first, and with few contenders, so that the large one can't use up its time.
    for size, names in (("small", [name for name in contenders if name in _ON_A_SMALL_MODEL]), ("large", contenders)):
        tables.print_header(f"{size} model", _SPEED_COLUMNS)
        for row in speed.compare(workloads[size], rates, names, deadline=start + _SECONDS_TO_START_IN):
            tables.print_row(row, _SPEED_COLUMNS)
            timings.append({"model": size, **row})
    timed = {row["contender"] for row in timings if row["model"] == "large"}
    untimed = [name for name in contenders if name not in timed]
    print("Ratios are to mixed precision. Peak memory is XLA's figure for the step's arguments and temporaries.")
    if untimed:
        print(f"There was no time left for these: --check --contenders {' '.join(untimed)}")

    faults = [f"{row['preset']}, {row['check']}: {row['detail']}" for row in checks if row["passed"] is False]
    for row in timings:
        if "error" in row and row["contender"] in POLICIES:  # a peer's failure says nothing of ours
            faults.append(f"{row['contender']}, the {row['model']} model's step: {row['error']}")
    results = {
        "passed": not faults,
        "jax": jax.__version__,
        "device": device.device_kind,
        "seconds": time.monotonic() - start,
        "checks": checks,
        "timings": timings,
        "untimed": untimed,
    }
    path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    print("\n" + "\n".join(f"FAILED  {fault}" for fault in faults) if faults else "\nEvery check passed.")
    print(f"The results are in {path}.")
    return not faults


def _print_checks(presets: Sequence[str]) -> list[dict[str, Any]]:
    tables.print_header("checks", {name: name for name in CHECKS})
    marks, rows = {True: "ok", False: "FAILED", None: "-"}, []
    for preset in presets:
        results = [{"preset": preset, "check": name, **_result(check, preset)} for name, check in CHECKS.items()]
        print(f"{preset:<14}" + "".join(f"{marks[result['passed']]:>15}" for result in results), flush=True)
        rows += results
    print("A dash is a check that doesn't apply to the preset, or to this device.")
    return rows


def _policy(name: str) -> st.Policy:
    """`auto` gives the checks' small weights bfloat16, so it is checked in the formats that it gives large ones."""
    return dataclasses.replace(st.Policy.of(name), tuned_for=None)


def _result(check: Check, preset: str) -> dict[str, Any]:
    try:
        return check(_policy(preset))._asdict()
    except Exception as error:  # A device that can't compile a preset has failed, and the others are still checked.
        return {"passed": False, "detail": f"{type(error).__name__}: {error}".splitlines()[0]}
