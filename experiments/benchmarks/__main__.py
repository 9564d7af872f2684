"""Times a donated AdamW step for each contender beside plain float32 Flax, or compiles it for an H100."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import jax

from . import measure
from .contenders import CONTENDERS
from .h100 import measure as h100_measure
from .h100.target import absent_h100
from .workloads import H100_WORKLOADS, workloads

_COLUMNS = {
    "step_ms": "step ms",
    "time": "time ratio",
    "compile_s": "compile s",
    "compile": "compile ratio",
    "state_bytes_per_param": "state B/param",
    "step_mb": "step MB",
    "memory": "memory ratio",
}
_H100_COLUMNS = {
    "modelled_ms": "modelled ms",
    "matmul_ms": "in matmuls",
    "time": "modelled ratio",
    "state_gb": "state GB",
    "temporaries_gb": "temporary GB",
    "temporaries": "temp. ratio",
    "compile_s": "compile CPU s",
    "compile": "compile ratio",
}
_H100_CONTENDERS = ("flax-fp8", "qwix-fp8", "bf16", "fp16", "fp8", "mxfp8")


def _line(row: dict[str, Any], columns: dict[str, str]) -> str:
    if "error" in row:
        return f"{row['contender']:<14}fails: {row['error'][:100]}"
    return f"{row['contender']:<14}" + "".join(f"{row[key]:>15.2f}" for key in columns)


def _kernel_line(kernel: Any) -> str:
    results = " ".join(f"{x.dtype}{list(x.shape)}" for x in kernel.instruction.results)
    source = kernel.instruction.attribute(r'op_name="(.*?)"')
    return f"{1e3 * kernel.seconds:>12.2f} ms  {results[:60]:<60}  {source[-60:]}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m scaled_training.experiments.benchmarks", description=__doc__)
    parser.add_argument(
        "--models", nargs="+", help=f"of {', '.join(workloads('cpu'))}; with --h100, of {', '.join(H100_WORKLOADS)}"
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=21, help="turns that each contender gets (default: 21)")
    parser.add_argument("--h100", action="store_true", help="compile for an H100, with no GPU, and model the time")
    parser.add_argument("--kernels", type=int, default=0, help="with --h100, list this many of the costliest kernels")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    available = H100_WORKLOADS if args.h100 else workloads(jax.default_backend())
    if unknown := [name for name in args.models or () if name not in available]:
        parser.error(f"--models: {unknown[0]!r} is none of {', '.join(available)}. --h100 has models of its own.")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")
    if args.kernels < 0 or (args.kernels and not args.h100):
        parser.error("--kernels takes a positive number, and needs --h100")
    try:
        device = absent_h100() if args.h100 else jax.devices()[0]
    except RuntimeError as error:
        parser.error(str(error))

    columns = _H100_COLUMNS if args.h100 else _COLUMNS
    print(
        f"jax {jax.__version__}",
        "for an H100. Times are modelled, not measured." if args.h100 else f"on {device.device_kind}",
    )
    for name in args.models or available:
        print(f"\n{name:<14}" + "".join(f"{title:>15}" for title in columns.values()), flush=True)
        rows = (
            h100_measure.compare(device, available[name], args.contenders or _H100_CONTENDERS)
            if args.h100
            else measure.compare(available[name], args.contenders or list(CONTENDERS), args.rounds, turn_seconds=0.1)
        )
        for row in rows:
            print(_line(row, columns), *map(_kernel_line, row.get("kernels", [])[: args.kernels]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
