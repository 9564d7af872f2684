"""JAX's persistent cache of compiled programs, as the command line uses it."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from ..training.devices import NO_SHARED_TUNING
from ..workdir.lock import flocked

_MAX_BYTES = 2**31
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)'"  # JAX's warning.


def keep_compiled_programs() -> None:
    """Turns the cache on, unless the user has set it up, or their cache folder can't be written to and locked.

    It is not in the workdir: whoever can write to it can make this user run their code.
    """
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "scaled-training")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with flocked(folder / ".lockfile", wait=True) as is_locked:  # The lock that JAX takes.
            if not is_locked:
                return
            for entry in folder.glob("*-cache"):
                # A process died before it wrote the time of use. JAX would then fail to add any other entry.
                if not entry.with_name(entry.name.removesuffix("-cache") + "-atime").exists():
                    entry.unlink()
    except (OSError, RuntimeError):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)


def let_each_process_compile_alone() -> None:
    """Lets several processes keep a cache that the user has set up. Call it before JAX starts."""
    settings, flags = jax.config.values, os.environ.get("XLA_FLAGS", "")
    has_cache = settings["jax_compilation_cache_dir"] is not None and settings["jax_enable_compilation_cache"]
    if has_cache and NO_SHARED_TUNING.partition("=")[0] not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {NO_SHARED_TUNING}".strip()


@contextlib.contextmanager
def replacing_damaged_entries() -> Iterator[None]:
    """JAX warns of an entry that it can't read, and compiles anew. But it writes no entry over one that exists."""
    show = warnings.showwarning

    def drop_or_show(message: Warning | str, *details: Any) -> None:
        damaged = re.match(_UNREADABLE, str(message))
        if not damaged or not _drop_entries(damaged[1]):
            show(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREADABLE)
        warnings.showwarning = drop_or_show  # type: ignore[assignment]
        yield


def _drop_entries(program: str) -> bool:
    """Whether any were dropped. The warning doesn't say which of the entries of that name it means."""
    entries = list(Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{glob.escape(program)}-*-cache"))
    try:
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
