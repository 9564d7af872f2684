"""What Ctrl-C and SIGTERM do in each phase of a run."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from ..errors import Interrupted


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Yields a list that Ctrl-C and SIGTERM are added to. Another Ctrl-C, seconds later, stops at once."""
    caught: list[int] = []
    times: list[float] = []

    def handle(number: int, frame: object) -> None:
        caught.append(number)
        times.append(time.monotonic())
        # Launchers often pass on a signal that the process already got.
        if number == signal.SIGINT and times[-1] - times[0] > 2:
            raise KeyboardInterrupt

    with _handled_by(handle, signal.SIGINT, signal.SIGTERM):
        yield caught


@contextlib.contextmanager
def postponed_signals() -> Iterator[None]:
    """A signal takes effect when the block has ended."""
    with caught_signals() as caught:
        yield
    if caught:
        signal.raise_signal(caught[0])


def sigterm_raises(message: str) -> contextlib.AbstractContextManager[None]:
    """SIGTERM raises Interrupted, so that half-written files are cleared away."""

    def handle(number: int, frame: object) -> None:
        raise Interrupted(message, number)

    return _handled_by(handle, signal.SIGTERM)


@contextlib.contextmanager
def _handled_by(handle: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
