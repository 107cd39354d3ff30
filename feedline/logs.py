"""Lines for the user. Rank 0 prints them; the other ranks show only warnings."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tqdm import tqdm

from feedline import world

log = logging.getLogger("feedline")


def print_line(text: str) -> None:
    """Print above any progress bar."""
    try:
        tqdm.write(text.encode(errors="backslashreplace").decode())
        sys.stdout.flush()
    except OSError:  # the terminal has closed, or Ctrl-C ended `tee`: the run must still save
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(self.format(record))


def start_logging() -> None:
    """Send Feedline's lines to standard output: all of rank 0's, and the others' warnings."""
    handler = AboveTheBar()
    if world.rank() > 0:
        handler.setFormatter(logging.Formatter(f"[rank {world.rank()}] %(message)s"))
    log.handlers, log.propagate, log.disabled = [handler], False, False
    log.setLevel(logging.INFO if world.rank() == 0 else logging.WARNING)


@contextmanager
def silenced() -> Iterator[None]:
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


def without_gpu(device: torch.device, consequence: str) -> bool:
    """Return whether `device` is no GPU and, if so, tell the user the consequence."""
    if device.type != "cuda":
        log.info(f"No GPU in use: {consequence}.")
    return device.type != "cuda"
