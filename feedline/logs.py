"""Lines for the user. Rank 0 prints them; the other ranks show only warnings.

`log.debug` is for details, which only the run folder's feedline.log gets.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from tqdm import tqdm

from feedline import world
from feedline.censor import censored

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


class Transcript(logging.Handler):
    """Appends every line to a job's feedline.log. They wait here until the job has its folder."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: list[str] = []
        self.path: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.waiting.append(f"{censored(self.format(record))}\n")
        if self.path:
            text, self.waiting = "".join(self.waiting), []
            with suppress(OSError), open(self.path, "ab") as file:  # a full disk is reported anyway
                file.write(text.encode(errors="backslashreplace"))


def log_to(folder: Path | None) -> None:
    """Keep this rank's lines, from the first on, in the folder's feedline.log; or stop that."""
    for handler in log.handlers:
        if isinstance(handler, Transcript):
            handler.path = folder and folder / "feedline.log"


def start_logging() -> None:
    """Send Feedline's lines to standard output: all of rank 0's, and the others' warnings."""
    handler = AboveTheBar(logging.INFO)
    if world.rank() > 0:
        handler.setFormatter(logging.Formatter(f"[rank {world.rank()}] %(message)s"))
    log.handlers, log.propagate, log.disabled = [handler, Transcript()], False, False
    log.setLevel(logging.DEBUG if world.rank() == 0 else logging.WARNING)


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
