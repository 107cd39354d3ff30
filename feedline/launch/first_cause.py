"""Of several ranks that fail, only the first says why. The others only saw it vanish."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch.distributed as dist

from feedline.errors import Diverged
from feedline.launch.failures import censored, describe, stop_status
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
        if store.add("failures", 1) == 1:
            if print_report:
                print(censored(report), file=sys.stderr)
            store.set("failure", report.encode(errors="backslashreplace"))  # type: ignore[arg-type]
        store.wait(["failure"])  # once we exit, the first rank may be killed in mid-report
    finally:
        leave(1)
