"""How a run that fails, or is stopped, tells the user.

Of several ranks that fail, only the first says why. The others only saw it vanish.
"""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist

from feedline.censor import censored
from feedline.distributed.signals import Stopped
from feedline.errors import Diverged, UserError, message_of
from feedline.processes import leave


def exit_code(error: BaseException) -> str | int | None:
    """Return what to give sys.exit: a report, or a status if there is nothing to say."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, SystemExit):  # it may hold the report of a spawned rank
        return censored(error.code) if isinstance(error.code, str) else error.code
    if isinstance(error, Diverged) and not is_first():  # all ranks diverge together
        return 1
    return censored(describe(error))


def is_first() -> bool:
    """Return whether this is rank 0, or the launcher. It needs no process group."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def describe(error: BaseException, heading: str = "") -> str:
    """Return a few lines for a user's mistake, and a traceback for anything else."""
    if isinstance(error, UserError):
        return f"Error: {message_of(error)}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"Error: {error}\nLower batch_size, or keep it and raise accumulate."
    return heading + "".join(traceback.format_exception(error)).strip()


@contextmanager
def reporting_to(store: dist.Store, print_report: bool) -> Iterator[None]:
    """End this rank if the block fails. Only the first rank to fail leaves a report."""
    try:
        yield
    except (Stopped, KeyboardInterrupt) as stop:
        leave(int(exit_code(stop) or 0))
    except Diverged:
        raise  # the ranks have left their group in good order
    except Exception as error:
        fail(store, describe(error, f"Rank {os.environ['RANK']} failed.\n"), print_report)


def fail(store: dist.Store, report: str, print_report: bool) -> NoReturn:
    """Put the report in the store, unless another rank was first, and exit with status 1."""
    try:
        if store.add("failures", 1) == 1:
            if print_report:
                print(censored(report), file=sys.stderr)
            store.set("failure", report.encode(errors="backslashreplace"))  # type: ignore[arg-type]
        store.wait(["failure"])  # once we exit, the first rank may be killed in mid-report
    finally:
        leave(1)
