"""Times the script's steps on the GPU's clock, since the host may be several steps ahead of it.

Waiting for the GPU after each step would be simpler, but the next step could then not be queued
while this one runs, and the script would seem slower than it is.
"""

import time
from collections import deque

import torch

Step = tuple[float, float, int]  # its wait for the batch, the rest, and its place in the epoch


class Mark:
    """A moment on the host, and the later one at which the GPU has done all queued up to it."""

    def __init__(self) -> None:
        self.time = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if torch.cuda.is_initialized() else None
        if self.event:
            self.event.record()

    def is_reached(self) -> bool:
        return not self.event or self.event.query()

    def lag_since(self, earlier: "Mark") -> float:
        """The seconds by which the GPU has fallen further behind. Negative if it has caught up."""
        if not (self.event and earlier.event and self.event.device == earlier.event.device):
            return 0
        earlier.event.synchronize()
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000 - (self.time - earlier.time)


class Steps:
    def __init__(self) -> None:
        self.ended: list[Step] = []
        self.queued: deque[tuple[Step, Mark, Mark]] = deque()

    def add(self, on_the_host: Step, began: Mark) -> None:
        """A step that the host has just ended."""
        self.queued.append((on_the_host, began, Mark()))
        self.collect(wait=False)

    def collect(self, wait: bool) -> None:
        """Note the steps that the GPU has ended too. With `wait`, that is all of them."""
        while self.queued and (wait or self.queued[0][2].is_reached()):
            (waited, rest, place), began, ended = self.queued.popleft()
            self.ended.append((waited, rest + ended.lag_since(began), place))
