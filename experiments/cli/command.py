"""Parses the command line, and runs what it asks for."""

import argparse
import ast
import atexit
import contextlib
import gc
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from ml_collections import ConfigDict

import scaled_training as st

from ..config.loading import config_of, field_type, load_config_file, override, shipped_configs
from ..config.records import record
from ..errors import Diverged, Interrupted, UserError
from ..processes import say
from ..tasks.registry import check_config, task_class
from ..training.allocator import reuse_freed_memory
from ..workdir.buckets import as_path, explaining_storage
from ..workdir.files import to_json
from .compilation_cache import replacing_damaged_entries
from .launch import set_up_process

_FIELD = "--config."
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="scaled-training",
        usage="%(prog)s --config CONFIG --workdir DIR [--config.FIELD=VALUE ...]",
        description="Trains a model, or runs a sweep. Rerun the same command to resume.",
        epilog="example:\n  %(prog)s --config default --workdir runs/fp8 --config.policy=fp8\n\n"
        f"policies: {', '.join(st.Policy.presets())},\n"
        "  auto for the fastest on this chip, or none for plain float32 Flax\n"
        f"shipped configs: {', '.join(shipped_configs())}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    add = parser.add_argument
    add("--config", help="a .py file with get_config(), or a shipped name")
    add("--workdir", metavar="DIR", help="the folder for checkpoints, logs and plots")
    add("--run-index", type=int, metavar="N", help="run only a sweep's Nth run, counted from 0")
    add("--preview", type=int, metavar="N", help="print a language run's first N examples, and train nothing")
    add("-h", "--help", action="store_true", help="show this, and with --config, that config's fields")
    add = parser.add_argument_group("a finished run").add_mutually_exclusive_group().add_argument
    add("--evaluate", metavar="DATASET", help="score its model on other data")
    add("--predict", metavar="INPUT", help="label image files, or continue a text")
    add = parser.add_argument_group("several processes").add_argument
    add("--distributed", action="store_true", help="let JAX find the processes (Slurm, Open MPI, TPU)")
    add("--coordinator", metavar="HOST:PORT", help="or name process 0's address, with these two:")
    add("--num-processes", type=int, metavar="N", help="how many processes there are")
    add("--process-id", type=int, metavar="I", help="which one this is, counted from 0")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with 1 if a run diverged or failed, 2 for bad input, 3 for a crash, and 128 plus the number of a signal."""
    atexit.register(gc.freeze)  # Or Python spends a second searching JAX's objects for cycles as it exits.
    try:
        with replacing_damaged_entries():
            _run(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        _exit(f"Error: {error}", 2)
    except Diverged as error:
        _exit(str(error), 1)
    except Interrupted as stop:
        _exit(str(stop), 128 + stop.signal_number)
    except KeyboardInterrupt:
        _exit("Stopped. Rerun the same command to resume from the last checkpoint.", 130)
    except Exception:  # Python's own status would be 1, and read as a run that diverged.
        _exit(traceback.format_exc().rstrip(), 3)


def _exit(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def _run(argv: list[str]) -> None:
    parser = _parser()
    fields, rest = _split_fields(argv)
    args, stray = parser.parse_known_args(rest)
    if args.help:
        print(parser.format_help())
        if args.config:
            config = record(config_of(load_config_file(args.config)))
            print("\n".join(["fields:", *(f"  {_FIELD}{name}={value}" for name, value in config.items())]))
        return
    if stray:
        parser.error(f"Unexpected argument {stray[0]}. A config field is set with --config.FIELD=VALUE")
    uses_model = args.evaluate is not None or args.predict is not None
    if uses_model and (not args.workdir or args.run_index is not None):
        parser.error("--evaluate and --predict need --workdir, with one finished run's folder, and no --run-index")
    if args.preview is not None:
        if args.preview < 1 or uses_model or not args.config:
            parser.error("--preview needs --config and a number above 0, and no --evaluate or --predict")
        say(_preview(args, fields))
        return
    if not uses_model and not (args.config and args.workdir):
        parser.error("Both --config and --workdir are needed, as in: --config default --workdir runs/first")

    # Before the config file, which may start JAX.
    reuse_freed_memory()
    set_up_process(args.distributed, args.coordinator, args.num_processes, args.process_id)
    if uses_model:
        say(_use_model(args, fields))
        return
    module = load_config_file(args.config)
    config = config_of(module)
    overrides = _parse_values(config, fields)
    override(config, overrides)

    # Imported late, so that help and typos don't wait for Orbax.
    from ..sweeps import plan_sweep, run_sweep
    from ..training.train import train_and_evaluate

    if hasattr(module, "sweep"):
        failed = run_sweep(plan_sweep(module, config, fixed=overrides), args.workdir, args.run_index)
        if failed:
            _exit(f"Failed: {', '.join(failed)}. Rerun the same command to try again.", 1)
    elif args.run_index is not None:
        parser.error(f"--run-index picks a run of a sweep, and {args.config} defines no sweep(add)")
    else:
        train_and_evaluate(config, args.workdir)


def _preview(args: argparse.Namespace, fields: dict[str, str | None]) -> str:
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the examples alone.
        config = config_of(load_config_file(args.config))
        override(config, _parse_values(config, fields))
        check_config(config)
        return task_class(config).preview(config, args.preview)


def _use_model(args: argparse.Namespace, fields: dict[str, str | None]) -> str:
    from ..training import finished

    # Standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr), explaining_storage():
        workdir = as_path(args.workdir)
        config = finished.config_of_run(workdir, config_of(load_config_file(args.config)) if args.config else None)
        finished.apply_overrides(config, _parse_values(config, fields))
        if args.predict is not None:
            return finished.predict(config, workdir, args.predict)
        return to_json(finished.evaluate(config, workdir, args.evaluate), indent=2)


def _split_fields(argv: list[str]) -> tuple[dict[str, str | None], list[str]]:
    """Separates `--config.FIELD=VALUE` and `--config.FIELD VALUE` from the other arguments."""
    fields: dict[str, str | None] = {}
    rest = []
    while argv:
        argument = argv.pop(0)
        if not argument.startswith(_FIELD):
            rest.append(argument)
            continue
        name, equals, text = argument.removeprefix(_FIELD).partition("=")
        value_follows = not equals and argv and not argv[0].startswith("--")
        if value_follows:
            fields[name] = argv.pop(0)
        else:
            fields[name] = text if equals else None
    return fields, rest


def _parse_values(config: ConfigDict, fields: dict[str, str | None]) -> dict[str, Any]:
    return {name: _parse_value(name, field_type(config, name), text) for name, text in fields.items()}


def _parse_value(name: str, kind: type, text: str | None) -> Any:
    if text is None:
        if kind is bool:
            return True
        raise UserError(f"{_FIELD}{name} needs a value: {_FIELD}{name}=VALUE.")
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        if issubclass(kind, int | float):
            return kind(text)
        if issubclass(kind, tuple | list | dict | ConfigDict):
            return kind(ast.literal_eval(text))
    except (KeyError, ValueError, TypeError, SyntaxError, AttributeError):
        kinds = {bool: "true or false", int: "a whole number", float: "a number", ConfigDict: "a Python dictionary"}
        raise UserError(f"{name} must be {kinds.get(kind, 'a Python tuple')}, not {text!r}.") from None
    return text
