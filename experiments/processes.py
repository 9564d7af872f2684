"""How a run's processes agree: process 0 prints and writes, and tells the others."""

import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from .errors import UserError

T = TypeVar("T")


def is_primary() -> bool:
    return jax.process_index() == 0


def say(message: str) -> None:
    """Prints once per run, above any progress bar."""
    if is_primary():
        with tqdm.external_write_mode() if sys.stderr.isatty() else contextlib.nullcontext():
            print(message, flush=True)


def on_primary(fn: Callable[[], T]) -> T:
    """Runs `fn` on process 0 alone. Every process gets its result, which must be JSON data, or raises its error."""
    if jax.process_count() == 1:
        return fn()
    reply: dict[str, Any] = {}
    if is_primary():
        try:
            reply["result"] = fn()
        except Exception as error:
            _broadcast({"error": str(error)})
            raise
    reply = _broadcast(reply)
    if "error" in reply:
        raise UserError(f"Process 0 failed: {reply['error']}")
    return reply["result"]


def _broadcast(message: dict[str, Any]) -> dict[str, Any]:
    encoded = json.dumps(message).encode()
    # Few distinct lengths, since each one is compiled.
    length = int(multihost_utils.broadcast_one_to_all(np.int32(max(1024, 1 << len(encoded).bit_length()))))
    received = multihost_utils.broadcast_one_to_all(np.frombuffer(encoded.ljust(length), np.uint8))
    return json.loads(np.asarray(received, np.uint8).tobytes())
