"""The ways a run ends early. The command line prints each as a message, without a traceback."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """Bad input, or a machine that can't do what was asked. The message gives the cause and the fix."""


class Refused(UserError):
    """The workdir holds a run that this config can't continue. Its results are untouched."""


class Missing(UserError):
    """An input is not there at all, such as the data. A finished run does without it where it can."""


class Damaged(UserError):
    """A checkpoint's files are not the ones that were saved."""

    def __init__(self, checkpoint: object, part: str, missing: bool) -> None:
        super().__init__(
            f"The checkpoint {checkpoint} is damaged: {part} {'is missing' if missing else 'has changed'}."
        )


class Diverged(Exception):
    """The run stayed non-finite. Its summary is written, with the status `diverged`."""


class Interrupted(Exception):
    """A signal stopped the run, after it saved a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def explaining_memory(activity: str, remedy: str) -> Iterator[None]:
    """Turns running out of memory, on the host or on a device, into a UserError."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        # XLA has no type of error for it, and passes it on under several codes.
        cause = re.search(
            r"(?i)(out of memory|failed to allocate|cannot allocate|unable to allocate|bad_alloc).*", str(error)
        )
        if not cause and not isinstance(error, MemoryError):
            raise
        detail = f" ({cause[0][:160].rstrip('.')})" if cause else ""
        raise UserError(f"Ran out of memory while {activity}{detail}.\n{remedy}") from error


def needs_config(field: str, recorded: str) -> UserError:
    return UserError(f"The run's {field} is {recorded[:80]}, from a config file. Pass that file with --config.")


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that lists the choices, led by the closest one if `word` looks like a typo for it."""
    choices = list(choices)
    close = difflib.get_close_matches(str(word), choices, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Choose from: {', '.join(choices)}."
