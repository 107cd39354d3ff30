"""Times training on the device's own timeline, and the share of it spent waiting for data.

Time spent in `next()` is the wrong measure. The host runs ahead of the GPU, so it may wait there
while the GPU is busy; and a copy that returns at once may still hold the GPU up. Instead, an event
goes into the compute stream on each side of `next()`. The first fires when the last step ends, and
the second when the next batch is ready, so what lies between them is the GPU's wait.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.profiler import record_function


class Times(NamedTuple):
    """One rank's seconds, for each step."""

    waits: list[float]  # until its batch was ready
    steps: list[float]  # from then until the step had run

    @property
    def total(self) -> float:
        return sum(self.waits) + sum(self.steps)

    @property
    def wait_share(self) -> float:
        return sum(self.waits) / self.total


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.waits: list[tuple[Any, Any]] = []

    def now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def seconds(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self.on_gpu else end - start

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Goes around `next(batches)`."""
        before = self.now()
        with record_function("next batch"):
            yield
        self.waits.append((before, self.now()))

    def read(self) -> Times:
        """The steps since the last reading. The host waits here for the GPU to catch up."""
        end = self.now()
        if self.on_gpu:
            end.synchronize()
        (asked, ready), self.waits = zip(*self.waits), []
        ended = *asked[1:], end
        return Times(list(map(self.seconds, asked, ready)), list(map(self.seconds, ready, ended)))
