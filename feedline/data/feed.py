"""What lies behind a Loader: it picks a strategy, starts it, and keeps it ahead of the loop.

The strategy works on the jobs that are expected next. If another batch is asked for, those under
way are dropped, and the same workers and cache carry on from the new place.
"""

import ctypes
import os
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from multiprocessing.util import Finalize
from typing import Any

import torch

from feedline import QUEUES, world
from feedline.data import loaders, neighbours
from feedline.data.augment import Augment, AugmentOptions
from feedline.data.batch import Batch
from feedline.data.choice import cache_room, choose_strategy
from feedline.data.dataset import Dataset
from feedline.data.plan import BatchId, Job, Plan
from feedline.data.workers import MOST_WORKERS
from feedline.errors import UserError
from feedline.stall import StallTimer

OMP_PAUSE_SOFT = 1  # from <omp.h>
STARTED: "weakref.WeakSet[Feed]" = weakref.WeakSet()

Load = Callable[..., Iterator[Batch]]  # a strategy: it takes the data set, the jobs and the device
Schedule = Callable[..., Iterator[tuple[Hashable, Job]]]  # batch ids and their jobs, from an id on


class Stream:
    """One running strategy, whose batches are asked for by their ids."""

    def __init__(self, load: Load, augment: Augment, schedule: Schedule) -> None:
        self.load, self.augment, self.schedule = load, augment, schedule
        self.expected: Iterator[tuple[Hashable, Job]] = iter(())
        self.upcoming: tuple[Hashable, Job] | None = None  # the next that the strategy will take
        self.under_way: deque[tuple[Hashable, Job]] = deque()  # those that it has taken
        self.batches: Generator[Batch, None, None] | None = None
        self.ran_out = False  # whether the strategy has been told that there are no more jobs

    def get(self, wanted: Hashable) -> Batch:
        """Return that batch, augmented. Any that were made ahead of it are dropped."""
        on_course = self.upcoming and self.upcoming[0] == wanted
        if not on_course and all(taken != wanted for taken, _ in self.under_way):
            self.expected = self.schedule(wanted)
            self.upcoming = next(self.expected)
            if self.ran_out:
                self.close()
        self.batches = self.batches or self.run_strategy()
        while True:
            batch = next(self.batches)
            arrived, job = self.under_way.popleft()
            if arrived == wanted:
                return self.augment(batch, job)

    def jobs(self) -> Iterator[Job]:
        """Hand the expected jobs to the strategy, and note each one that it takes."""
        while taken := self.upcoming:
            self.under_way.append(taken)
            self.upcoming = next(self.expected, None)
            yield taken[1]
        self.ran_out = True

    def run_strategy(self) -> Generator[Batch, None, None]:
        # A DataLoader stops its workers once nothing refers to it. So no variable holds the loader
        # (on Python 3.12.3, closing a generator frees nothing), and an error's frames are emptied.
        try:
            yield from self.load(self.augment.dataset, self.jobs(), self.augment.device)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise

    def close(self) -> None:
        """End the strategy's workers."""
        if self.batches:
            self.batches.close()
        self.batches, self.ran_out = None, False
        self.under_way.clear()


@dataclass(eq=False)
class Feed:
    """The settings and the running workers of one Loader, or of a pair that shares them.

    What is None is looked up when it is needed, so a feed may be made before the process group is.
    """

    dataset: Dataset
    rank_plan: Plan  # as if there were one rank, so its batch size is a rank's
    options: AugmentOptions
    layout: torch.memory_format = torch.preserve_format
    last_stages: dict[str, Any] = field(default_factory=dict)  # of the augmentation
    strategy: str | Load | None = None
    name: str | None = None  # of the strategy, once that has been chosen
    workers: int | None = None
    budget_gb: float | None = None
    ranks: tuple[int, int] | None = None  # this one, and their number
    given_device: torch.device | None = None
    stall_timeout: float | None = None
    max_skipped: float = 1.0  # the share of the training samples that may be unreadable
    step: int = 0  # of the latest training batch. A validation is expected to follow it

    def __post_init__(self) -> None:
        self.stream: Stream | None = None
        self.skipped: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the workers behind. A copy that is sent to a spawned rank starts its own."""
        return vars(self) | {"stream": None, "timer": None}

    @property
    def plan(self) -> Plan:
        rank, size = self.ranks or (world.rank(), world.size())
        batch_size = self.rank_plan.batch_size * size
        return replace(self.rank_plan, batch_size=batch_size, rank=rank, world_size=size)

    @property
    def world_size(self) -> int:
        """Count the program's ranks, which may be more than those that share this data."""
        return max(self.plan.world_size, world.size())

    @property
    def device(self) -> torch.device:
        """Return the given device, or the GPU that the program has selected, or this rank's."""
        device = self.given_device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type != "cuda":
            return device
        if (device.index or 0) >= (gpus := torch.cuda.device_count()):
            raise UserError(
                f'device="{device}", but PyTorch sees {gpus} GPU(s). Check nvidia-smi, or leave '
                "`device` out."
            )
        if device.index is None:
            return torch.device("cuda", neighbours.own_gpu(self.plan.rank, self.world_size))
        return device

    def make_augment(self) -> Augment:
        return Augment(self.dataset, self.device, self.options, self.layout, self.last_stages)

    def get(self, split: str, number: int) -> Batch:
        """Return a split's batch by its number from 0. Training's count on through the epochs."""
        if split == "train":
            self.step = number + 1
        stream = self.stream or self.start()
        self.started_for[0].prepare(max(self.step - 1, 0))
        device = stream.augment.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            try:
                with self.timer.waiting():
                    batch = stream.get(BatchId(self.step, None if split == "train" else number))
            except BaseException:  # Ctrl-C in a notebook too: the next pass starts afresh
                self.close()
                raise
        self.skipped.update(batch.skipped.values())
        return batch

    def start(self) -> Stream:
        """Start the strategy's stream, and register it to be closed when the process ends."""
        self.started_for = self.plan, self.device
        self.stream = Stream(self.load(), self.make_augment(), self.plan.jobs_from)
        self.timer = StallTimer(self.stall_timeout)
        STARTED.add(self)
        # Unlike atexit, this also runs as a rank from mp.spawn ends, and never in a forked copy.
        # Its priority puts it before the closing of a DataLoader's queues, which have 10.
        Finalize(self, self.stream.close, exitpriority=20)
        return self.stream

    def close_if_moved(self) -> None:
        """End workers that were started for another rank or device than the program has now."""
        if self.stream and self.started_for != (self.plan, self.device):
            self.close()

    def close(self) -> None:
        if self.stream:
            self.stream.close()
            self.timer.close()
        self.stream = None

    def load(self) -> Load:
        """Return the strategy's `load`, bound to this rank's share of the machine."""
        workers, budget_gb, name, device = self.workers, self.budget_gb, self.strategy, self.device
        ranks_here = neighbours.count(self.world_size, device)
        if workers is None:
            workers = min(neighbours.cores(self.world_size, ranks_here), MOST_WORKERS)
        if callable(name):
            return partial(name, workers=workers)
        if budget_gb is None and name != "resident":
            budget_gb = cache_room(ranks_here) / 1e9
        if name in (None, "auto"):
            name = choose_strategy(self.dataset, device, 1e9 * (budget_gb or 0))
        self.name = name
        nvjpeg = name in ("gpu_decode", "cached", "resident") and device.type == "cuda"
        if nvjpeg and QUEUES not in os.environ:
            warnings.warn(
                "Import feedline before the program first uses CUDA. Otherwise it cannot set "
                f"{QUEUES}, and JPEG decoding may wait behind your training step.",
                stacklevel=6,
            )
        if name in ("cached", "resident"):
            load = import_module(f"{loaders.__name__}.cached").load
            return partial(load, workers=workers, on_gpu=name == "resident", budget_gb=budget_gb)
        return partial(import_module(f"{loaders.__name__}.{name}").load, workers=workers)


def forget_streams() -> None:
    """Make a forked child's loaders start afresh, since it has none of its parent's threads."""
    for feed in STARTED:
        # It must never be freed here, even at exit, since that would end the parent's workers.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(feed.stream))
        feed.stream = None


def pause_openmp() -> None:
    """End OpenMP's threads before a fork, or the child would wait for them for ever.

    Augmenting on the CPU starts them. Each process starts its own again when it needs them.
    """
    if STARTED and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(OMP_PAUSE_SOFT)


os.register_at_fork(before=pause_openmp, after_in_child=forget_streams)
