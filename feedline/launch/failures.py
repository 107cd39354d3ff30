"""How a run that fails, or is stopped, tells the user: once, and by its first cause."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist

from feedline.errors import Diverged, UserError, message_of
from feedline.launch.signals import Stopped
from feedline.processes import leave


@contextmanager
def reporting_to(store: dist.Store, print_report: bool) -> Iterator[None]:
    """Ends this rank if the block fails. Only the first rank to fail leaves a report."""
    try:
        yield
    except (Stopped, KeyboardInterrupt) as stop:
        leave(stop_status(stop))
    except Diverged:
        raise  # the ranks have left their group in good order
    except Exception as error:
        fail(store, describe(error, f"Rank {os.environ['RANK']} failed.\n"), print_report)


def fail(store: dist.Store, report: str, print_report: bool) -> NoReturn:
    try:
        if store.add("failures", 1) == 1:  # the others only saw that rank vanish
            if print_report:
                print(report, file=sys.stderr)
            store.set("failure", report.encode(errors="backslashreplace"))  # type: ignore[arg-type]
        store.wait(["failure"])  # once we exit, the first rank may be killed in mid-report
    finally:
        leave(1)


def describe(error: Exception, heading: str = "") -> str:
    """A few lines for a user's mistake; a traceback for anything else."""
    if isinstance(error, UserError):
        return f"Error: {message_of(error)}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"Error: {error}\nLower batch_size, or keep it and raise accumulate."
    return heading + "".join(traceback.format_exception(error)).strip()


def stop_status(stop: BaseException) -> int:
    return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)
