"""Measures what a loader costs besides time: CPU cores and memory."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from feedline.data.cache import GB


def cpu_seconds() -> float:
    """Return the CPU time used so far by this rank and every process that it has started."""
    rank = psutil.Process()
    total = time.process_time() + sum(rank.cpu_times()[2:4])  # 2 and 3: children that have ended
    for child in rank.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def host_bytes() -> int:
    """Return the memory in use on the machine. No figure per process counts shared pages once."""
    memory = psutil.virtual_memory()
    return memory.total - memory.available


def gpu_gb(device: torch.device) -> float | None:
    """Return the memory in use on the GPU. Allocators keep what they take, so it is the peak."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return (total - free) / GB


@contextmanager
def watching_host_memory() -> Iterator[list[float]]:
    """Yield a list that gains a reading five times a second, in GB above the first level."""
    before, readings, done = host_bytes(), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            readings.append((host_bytes() - before) / GB)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()
