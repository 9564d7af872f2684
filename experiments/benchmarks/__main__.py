"""Times a donated AdamW step for each contender, compiles it for a GPU that isn't there, or checks this device."""

from __future__ import annotations

import argparse
import collections
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import scaled_training as st

from . import check, measure, tables
from .compiled import measure as compiled_measure
from .compiled.cards import CARDS, Card, absent_mesh
from .contenders import CONTENDERS, MIXED_PRECISION, NARROW_PRESETS, POLICIES, USUAL_CONTENDERS
from .workloads import COMPILED_WORKLOADS, workloads

_COLUMNS = {
    "step_ms": "step ms",
    "time": "time ratio",
    "compile_s": "compile s",
    "compile": "compile ratio",
    "state_bytes_per_param": "state B/param",
    "step_mb": "step MB",
    "memory": "memory ratio",
}
_COMPILED_COLUMNS = {
    "modelled_ms": "modelled ms",
    "matmul_ms": "in matmuls",
    "time": "modelled ratio",
    "state_gb": "state GB",
    "temporaries_gb": "temporary GB",
    "temporaries": "temp. ratio",
    "memory": "memory ratio",
    "sent_gb": "sent GB",
    "compile_s": "compile CPU s",
    "compile": "compile ratio",
}
_FINE_TUNING_COLUMNS = {"state_gb": "state GB", "temporaries_gb": "temporary GB", "total_gb": "together GB"}
_CARD_FLAGS = " or ".join(f"--{card.name.lower()}" for card in CARDS)
_DEFAULT_JSON = Path("device-check.json")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--check", action="store_true", help="say whether this device is right, and time each preset")
    for card in CARDS:
        purpose = f"compile for an {card.name}, with no GPU, and model the time"
        modes.add_argument(f"--{card.name.lower()}", dest="card", action="store_const", const=card, help=purpose)
    add = parser.add_argument
    add("--models", nargs="+", help=f"of {', '.join(workloads('cpu'))}; for a card, of {', '.join(COMPILED_WORKLOADS)}")
    add("--contenders", nargs="+", choices=CONTENDERS)
    add("--rounds", type=int, default=21, help="turns that each contender gets (default: 21)")
    add("--json", type=Path, help=f"with --check, where to write the results (default: {_DEFAULT_JSON})")
    add("--kernels", type=int, default=0, help="for a card, list this many of the costliest kernels")
    add("--plot", type=Path, metavar="PNG", help="for a card, draw the ratios of time and memory in this file")
    add(
        "--fine-tune",
        nargs="+",
        type=int,
        metavar="LORA_RANK",
        help="for a card, show the memory of finetune_llama on Llama 3 8B, at these ranks; 0 trains every weight",
    )
    return parser


def _require_writable(flag: str, path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"The results can't be written to {path}. Give {flag} a file in a folder that you can write.")


def _validate(args: argparse.Namespace) -> None:
    available = COMPILED_WORKLOADS if args.card else workloads("cpu")
    if args.check and args.models:
        raise ValueError("--check has models of its own, and takes no --models")
    if args.check and args.contenders and not set(args.contenders) & set(POLICIES):
        raise ValueError(f"--check needs a preset among its --contenders: {', '.join(POLICIES)}")
    if unknown := [name for name in args.models or () if name not in available]:
        raise ValueError(f"--models: {unknown[0]!r} is none of {', '.join(available)}. A card has models of its own.")
    if args.rounds < 1:
        raise ValueError(f"--rounds must be at least 1, but is {args.rounds}")
    if args.kernels < 0 or (args.kernels and not args.card):
        raise ValueError(f"--kernels takes a positive number, and needs {_CARD_FLAGS}")
    if args.json and not args.check:
        raise ValueError("--json needs --check")
    if args.check:
        _require_writable("--json", args.json or _DEFAULT_JSON)
    if args.plot and (not args.card or args.fine_tune):
        raise ValueError(f"--plot needs {_CARD_FLAGS}, and takes no --fine-tune")
    if args.plot:
        _require_writable("--plot", args.plot)
    if args.fine_tune and (min(args.fine_tune) < 0 or not args.card or args.models or args.kernels):
        raise ValueError(f"--fine-tune takes ranks of 0 or more, and no --models or --kernels. It needs {_CARD_FLAGS}")
    if args.fine_tune and not {MIXED_PRECISION, *st.Policy.presets()}.issuperset(args.contenders or ()):
        raise ValueError(f"--fine-tune compares {MIXED_PRECISION} and the presets: {', '.join(st.Policy.presets())}")


def _print_timed(models: Sequence[str] | None, contenders: Sequence[str], rounds: int) -> None:
    available = workloads(jax.default_backend())
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in models or available:
        tables.print_header(name, _COLUMNS)
        for row in measure.compare(available[name], contenders, rounds, turn_seconds=0.1):
            tables.print_row(row, _COLUMNS)


def _print_compiled(
    card: Card, models: Sequence[str] | None, contenders: Sequence[str], kernel_count: int
) -> dict[str, list[dict[str, Any]]]:
    """Returns each model's rows."""
    results = collections.defaultdict(list)
    print(f"jax {jax.__version__} for an {card.name}. Times are modelled, not measured. Figures are for one card.")
    for name in models or COMPILED_WORKLOADS:
        tables.print_header(name, _COMPILED_COLUMNS)
        for row in compiled_measure.compare(card, COMPILED_WORKLOADS[name], contenders):
            results[name].append(row)
            tables.print_row(row, _COMPILED_COLUMNS)
            for kernel in row.get("kernels", [])[:kernel_count]:
                shapes = " ".join(f"{x.dtype}{list(x.shape)}" for x in kernel.instruction.results)
                source = kernel.instruction.attribute(r'op_name="(.*?)"')
                print(f"{1e3 * card.rates.seconds(kernel):>12.2f} ms  {shapes[:60]:<60}  {source[-60:]}")
    return results


def _print_fine_tuning(card: Card, ranks: Sequence[int], contenders: Sequence[str]) -> None:
    from .compiled import fine_tuning  # It loads the driver, which the other benchmarks do without.

    print(f"jax {jax.__version__} for an {card.name}. Memory is XLA's figure, for {fine_tuning.DESCRIPTION}.")
    for rank in ranks:
        tables.print_header(f"LoRA, rank {rank}" if rank else "whole", _FINE_TUNING_COLUMNS)
        for name in contenders:
            tables.print_row(fine_tuning.memory(absent_mesh(card), name, rank), _FINE_TUNING_COLUMNS)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status, which is 1 if a check has failed."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        _validate(args)
        if args.card:
            absent_mesh(args.card)  # to say at once if the compiler is missing
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    if args.check:
        contenders = args.contenders or ("flax-fp8", *POLICIES)
        return 0 if check.run(list(dict.fromkeys(contenders)), args.json or _DEFAULT_JSON) else 1
    if args.fine_tune:
        _print_fine_tuning(args.card, args.fine_tune, args.contenders or (MIXED_PRECISION, "fp8"))
    elif args.card:
        contenders = args.contenders or ("flax-fp8", "qwix-fp8", "auto", *NARROW_PRESETS)
        results = _print_compiled(args.card, args.models, contenders, args.kernels)
        if args.plot:
            from .compiled import plot  # The other benchmarks run without Matplotlib.

            plot.draw(args.card.name, results).savefig(args.plot, format="png", dpi=110)
    else:
        _print_timed(args.models, args.contenders or USUAL_CONTENDERS, args.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
