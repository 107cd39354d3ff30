"""Times a run's real steps, and finds its ceiling among them.

The first steps are the warm-up: compiling, cuDNN's search for kernels and recording a CUDA graph.
The next few batches are gathered on the device beforehand, and their steps run while the loader is
idle. Those give the ceiling. Only the steps after that count towards the run's speed.
"""

import math
import multiprocessing
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, islice
from statistics import median_low
from typing import NamedTuple

import numpy as np
import psutil
import torch

from feedline import world
from feedline.data.batch import Batch
from feedline.logs import log
from feedline.speed import shortfall
from feedline.speed.clock import Clock, Times

CEILING_STEPS = {"cuda": 8, "cpu": 2}  # at most
POLL, LONGEST_WAIT = 0.05, 1.0  # seconds, in waiting for the loader to fall idle
WARM_UP, CEILING, FED = range(3)  # the kinds of step


class Reading(NamedTuple):
    images: int
    seconds: float
    wait_share: float  # of the worst rank
    spent: dict[str, float]  # seconds by cause: see shortfall.py
    counts: bool  # false if all its steps were of the warm-up or the ceiling


class Meter:
    def __init__(self, device: torch.device, batch_size: int, warm_up_steps: int) -> None:
        self.device, self.batch_size, self.warm_up_steps = device, batch_size, warm_up_steps
        self.clock = Clock(device)
        self.kinds: list[int] = []  # of the steps since the last reading
        self.held: deque[Batch] = deque()
        self.ceiling_seconds: list[float] = []  # of each such step
        self.waited = np.zeros(world.size())  # for data, by rank

    def timed(self, batches: Iterator[Batch], steps: int) -> Iterator[Batch]:
        """The same batches, in the same order."""
        size = 0
        for number in range(steps):
            with self.clock.waiting():
                if number <= self.warm_up_steps:
                    count = self.room_for(size) if number == self.warm_up_steps else 1
                    self.hold(islice(batches, count))
                kind = WARM_UP if number < self.warm_up_steps else CEILING if self.held else FED
                batch = self.held.popleft() if self.held else next(batches)
            self.kinds.append(kind)
            size = sum(tensor.nbytes for tensor in batch.tensors())
            yield batch

    def room_for(self, batch_bytes: int) -> int:
        """How many batches to hold. By now the model has taken the memory that it needs."""
        count = CEILING_STEPS[self.device.type]
        if self.device.type == "cuda":
            count = min(count, torch.cuda.mem_get_info(self.device)[0] // (8 * batch_bytes))
        return max(1, min(world.gather(count)))

    def hold(self, batches: Iterator[Batch]) -> None:
        """Copies, since a loader may reuse a batch's memory once it has been asked for the next."""
        self.held.extend(batch.clone() for batch in batches)
        if self.device.type == "cuda" or len(self.held) > 1:
            wait_until_idle(self.device)

    def read(self) -> Reading | None:
        """The steps since the last reading. The host waits here for the GPU and the other ranks."""
        kinds, self.kinds = np.array(self.kinds), []
        if not len(kinds):
            return None
        ranks = world.gather(self.clock.read())
        if CEILING in kinds:
            steps = np.min([rank.steps for rank in ranks], axis=0)
            self.ceiling_seconds += steps[kinds == CEILING].tolist()
            if not self.held:
                speed = self.batch_size / median_low(self.ceiling_seconds)
                log.info(f"The ceiling, the speed with no loading, is {speed:,.0f} images/s.")

        chosen, counts = kinds == kinds.max(), bool(kinds.max() == FED)
        ranks = [
            Times([wait * counts for wait in compress(waits, chosen)], [*compress(steps, chosen)])
            for waits, steps in ranks
        ]
        self.waited += [sum(rank.waits) for rank in ranks]
        return Reading(
            images=int(chosen.sum()) * self.batch_size,
            seconds=max(rank.total for rank in ranks),
            wait_share=max(rank.wait_share for rank in ranks),
            spent=shortfall.split(ranks, median_low(self.ceiling_seconds or [math.inf])),
            counts=counts,
        )


def wait_until_idle(device: torch.device) -> None:
    """A loader rests once its queue is full. It then takes no part of the GPU or of the cores."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    for _ in range(round(LONGEST_WAIT / POLL)):
        before = cpu_seconds()
        time.sleep(POLL)
        if cpu_seconds() - before < POLL / 4:
            break


def cpu_seconds() -> float:
    """Used so far by this rank and its workers."""
    total = time.process_time()
    for worker in multiprocessing.active_children():
        with suppress(psutil.Error):
            total += sum(psutil.Process(worker.pid).cpu_times()[:2])
    return total
