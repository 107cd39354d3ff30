"""Turns SIGTERM, SIGHUP and Ctrl-C into a stop at a step that all ranks agree on."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from feedline import world

# SIGHUP means that the terminal has closed. Under nohup it stays ignored.
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
STOP_SIGNALS += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
REPEAT_WINDOW = 5  # seconds. One Ctrl-C can come twice: from the terminal and the launcher

received: dict[int, float] = {}  # the signals that came, and when


class Stopped(SystemExit):
    """Ends a rank with the status that a shell gives for this signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


@contextmanager
def deferred(on_stop: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Only note a stop signal inside this block, and leave it to `stop_if_asked`.

    `on_stop` runs on every rank before it exits. A second Ctrl-C, later, is not deferred.
    """

    def note(number: int, _frame: object) -> None:
        waited = time.monotonic() - received.setdefault(number, time.monotonic())
        if number == signal.SIGINT and waited > REPEAT_WINDOW:
            raise KeyboardInterrupt

    handlers = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield
    except Stopped:
        on_stop()
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        received.clear()


def stop_if_asked() -> None:
    """Raise Stopped on every rank, if any of them has had a signal. All ranks must call it."""
    if number := world.largest(max(received, default=0)):
        raise Stopped(number)
