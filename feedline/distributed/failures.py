"""How a run that fails, or is stopped, tells the user."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist

from feedline.config.secrets import KNOWN, WITHHELD
from feedline.data.urls import without_credentials
from feedline.distributed.signals import Stopped
from feedline.errors import Diverged, UserError, message_of
from feedline.processes import leave


def exit_code(error: BaseException) -> str | int | None:
    """For sys.exit: a report, or a status if there is nothing to say."""
    if isinstance(error, Stopped | KeyboardInterrupt):
        return stop_status(error)
    if isinstance(error, SystemExit):  # it may hold the report of a spawned rank
        return censored(error.code) if isinstance(error.code, str) else error.code
    if isinstance(error, Diverged) and not is_first():  # all ranks diverge together
        return 1
    return censored(describe(error))


def censored(report: str) -> str:
    """An error from anyone's code may quote a secret that the command gave it."""
    report = without_credentials(report)
    for secret in sorted(KNOWN, key=len, reverse=True):
        # A message needs its paths, and a short text could be part of any word.
        if len(secret) > 7 and not (secret.startswith("/") or os.path.exists(secret)):
            report = report.replace(secret, WITHHELD)
    return report


def is_first() -> bool:
    """Whether this is rank 0, or the launcher. It needs no process group."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def describe(error: BaseException, heading: str = "") -> str:
    """A few lines for a user's mistake; a traceback for anything else."""
    if isinstance(error, UserError):
        return f"Error: {message_of(error)}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"Error: {error}\nLower batch_size, or keep it and raise accumulate."
    return heading + "".join(traceback.format_exception(error)).strip()


def stop_status(stop: BaseException) -> int:
    return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)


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
        if store.add("failures", 1) == 1:
            if print_report:
                print(censored(report), file=sys.stderr)
            store.set("failure", report.encode(errors="backslashreplace"))  # type: ignore[arg-type]
        store.wait(["failure"])  # once we exit, the first rank may be killed in mid-report
    finally:
        leave(1)
