"""Lines for the user. Rank 0 speaks for all; the other ranks show only warnings."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

log = logging.getLogger("feedline")


@contextmanager
def silenced() -> Iterator[None]:
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


def without_gpu(device: torch.device, consequence: str) -> bool:
    """Whether a loader is running on the CPU. If so, it says which part of it has no effect."""
    if device.type != "cuda":
        log.info(f"No GPU in use: {consequence}.")
    return device.type != "cuda"
