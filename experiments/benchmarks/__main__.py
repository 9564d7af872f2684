"""Times a donated AdamW step for each contender beside plain float32 Flax, or compiles it for an H100."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import jax

import scaled_training as st

from . import measure
from .contenders import CONTENDERS, MIXED_PRECISION, USUAL_CONTENDERS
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
_FINE_TUNING_COLUMNS = {"state_gb": "state GB", "temporaries_gb": "temporary GB", "total_gb": "together GB"}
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
    parser.add_argument(
        "--fine-tune",
        nargs="+",
        type=int,
        metavar="LORA_RANK",
        help="with --h100, show the memory of finetune_llama on Llama 3 8B, at these ranks; 0 trains every weight",
    )
    return parser


def _header(name: str, columns: dict[str, str]) -> str:
    return f"\n{name:<14}" + "".join(f"{title:>15}" for title in columns.values())


def _print_fine_tuning(device: Any, ranks: Sequence[int], contenders: Sequence[str]) -> None:
    from .h100 import fine_tuning  # It loads the driver, which the other benchmarks do without.

    print(f"jax {jax.__version__} for an H100. Memory is XLA's figure, for {fine_tuning.DESCRIPTION}.")
    for rank in ranks:
        print(_header(f"LoRA, rank {rank}" if rank else "whole", _FINE_TUNING_COLUMNS), flush=True)
        for name in contenders:
            print(_line(fine_tuning.memory(device, name, rank), _FINE_TUNING_COLUMNS), flush=True)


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
    fine_tuners = args.contenders or (MIXED_PRECISION, "fp8")
    if args.fine_tune and (min(args.fine_tune) < 0 or not args.h100 or args.models or args.kernels):
        parser.error("--fine-tune takes ranks of 0 or more. It needs --h100, and takes no --models or --kernels")
    if args.fine_tune and not {MIXED_PRECISION, *st.Policy.presets()}.issuperset(fine_tuners):
        parser.error(f"--fine-tune compares {MIXED_PRECISION} and the presets: {', '.join(st.Policy.presets())}")
    try:
        device = absent_h100() if args.h100 else jax.devices()[0]
    except RuntimeError as error:
        parser.error(str(error))
    if args.fine_tune:
        return _print_fine_tuning(device, args.fine_tune, fine_tuners)

    columns = _H100_COLUMNS if args.h100 else _COLUMNS
    print(
        f"jax {jax.__version__}",
        "for an H100. Times are modelled, not measured." if args.h100 else f"on {device.device_kind}",
    )
    for name in args.models or available:
        print(_header(name, columns), flush=True)
        rows = (
            h100_measure.compare(device, available[name], args.contenders or _H100_CONTENDERS)
            if args.h100
            else measure.compare(available[name], args.contenders or USUAL_CONTENDERS, args.rounds, turn_seconds=0.1)
        )
        for row in rows:
            print(_line(row, columns), *map(_kernel_line, row.get("kernels", [])[: args.kernels]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
