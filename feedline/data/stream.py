"""A loader and the batch augmentation, running ahead of whoever asks for their batches.

train.py and feedline.Loader both get theirs here. The loader works on the jobs that are expected
next. If another batch is asked for, those under way are dropped, and the same workers and cache
carry on from the new place.
"""

import traceback
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import nullcontext
from importlib.util import find_spec

import torch

from feedline import machine, world
from feedline.data.augment import Augment
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.sources.index import Files

Load = Callable[..., Iterator[Batch]]  # takes the data set, the jobs and the device
Forecast = Callable[..., Iterator[tuple[Hashable, Job]]]  # the places and jobs, from a place on


class Stream:
    def __init__(self, load: Load, augment: Augment, forecast: Forecast) -> None:
        self.load, self.augment, self.forecast = load, augment, forecast
        self.expected: Iterator[tuple[Hashable, Job]] = iter(())
        self.upcoming: tuple[Hashable, Job] | None = None  # the next that the loader will take
        self.under_way: deque[tuple[Hashable, Job]] = deque()  # those that it has taken
        self.batches: Generator[Batch, None, None] | None = None
        self.ran_out = False  # whether the loader has been told that there are no more jobs

    def get(self, place: Hashable) -> Batch:
        restart = False
        on_course = self.upcoming and self.upcoming[0] == place
        if not on_course and all(taken != place for taken, _ in self.under_way):
            self.expected = self.forecast(place)
            self.upcoming, restart = next(self.expected), self.ran_out
        if restart:
            self.close()
        self.batches = self.batches or self.run_loader()
        # Ranks run out of jobs at different times, so a second start must not wait for the others.
        with world.alone() if restart else nullcontext():
            while True:
                batch = next(self.batches)
                arrived, job = self.under_way.popleft()
                if arrived == place:
                    return self.augment(batch, job)

    def jobs(self) -> Iterator[Job]:
        while taken := self.upcoming:
            self.under_way.append(taken)
            self.upcoming = next(self.expected, None)
            yield taken[1]
        self.ran_out = True

    def run_loader(self) -> Generator[Batch, None, None]:
        # A DataLoader stops its workers once nothing refers to it. So no variable holds the loader
        # (on Python 3.12.3, closing a generator frees nothing), and an error's frames are emptied.
        try:
            yield from self.load(self.augment.dataset, self.jobs(), self.augment.device)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise

    def close(self) -> None:
        """End the loader's workers."""
        if self.batches:
            self.batches.close()
        self.batches, self.ran_out = None, False
        self.under_way.clear()


CACHE_SHARE = 0.25  # of a rank's part of the free host memory


def cache_room(ranks_on_machine: int) -> float:
    """The bytes that a rank's cache may take unasked."""
    return CACHE_SHARE * machine.free_memory() / ranks_on_machine


def suited(dataset: Dataset, device: torch.device, room: float) -> str:
    """A cache if all the decoded images fit in `room` bytes, or else the fastest decoder."""
    # Only plain files: any other source may give a new image each time that it is read.
    fits = isinstance(dataset.info.source, Files) and dataset.total_bytes <= room
    names = ["cached"] * (fits and not dataset.info.is_random) + ["gpu_decode"] * (
        device.type == "cuda"
    )
    # A fork may have deleted either.
    return next((name for name in names if find_spec(f"{__package__}.loaders.{name}")), "pinned")
