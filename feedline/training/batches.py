"""A run's training and validation batches, from one loader that lasts the whole run.

Its workers therefore start once, and are already loading the validation set while the steps before
it run. The loop may still validate at any other step, or skip a validation: see data/stream.py.
"""

import gc
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Self

from omegaconf import DictConfig

from feedline import machine, world
from feedline.config.nodes import instantiate
from feedline.data.augment import Augment
from feedline.data.batch import Batch
from feedline.data.plan import BatchId, Plan
from feedline.data.stream import Load, Stream
from feedline.data.workers import MOST_WORKERS
from feedline.stall import StallTimer


class Batches:
    """The end of its `with` block stops the loader's threads and workers."""

    def __init__(self, cfg: DictConfig, plan: Plan, augment: Augment, step: int = 0) -> None:
        self.plan, self.step, self.timeout = plan, step, cfg.stall_timeout
        self.stream = Stream(make_loader(cfg.loader), augment, plan.jobs_from)
        # A resumed run may begin with a validation that some ranks have no part in. The others'
        # loaders must then start without waiting for theirs.
        self.ranks_in_step = not step or plan.val_size >= plan.world_size

    def train(self) -> Iterator[Batch]:
        """A batch for each step that is left."""
        while self.step < self.plan.last_step:
            self.step += 1
            yield self.get(BatchId(self.step))

    def val(self) -> Iterator[Batch]:
        """This rank's share of the validation set."""
        step = self.step
        return (self.get(BatchId(step, number)) for number in range(len(self.plan.val_jobs())))

    def get(self, place: BatchId) -> Batch:
        with nullcontext() if self.ranks_in_step else world.alone():
            batch = self.stream.get(place)
        self.timer.reset()
        return batch

    def __enter__(self) -> Self:
        gc.freeze()  # a full collection would walk all of PyTorch's objects, and stall the loop
        self.timer = StallTimer(self.timeout)
        return self

    def __exit__(self, *_: object) -> None:
        self.stream.close()
        self.timer.close()
        gc.unfreeze()


def make_loader(loader: DictConfig) -> Load:
    return partial(instantiate, loader, workers=workers_of(loader), without=("name",))


def workers_of(loader: DictConfig) -> int:
    return min(machine.cores_per_rank(), MOST_WORKERS) if loader.workers is None else loader.workers
