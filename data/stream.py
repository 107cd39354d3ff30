"""A running loader that can jump to any step, for feedline.Loader.

It loads ahead without end. After a `break` or `set_epoch`, the batches under way are dropped, and
the workers and any cache carry on from the new step.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import cycle, islice

import torch

from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.feed import feed
from feedline.data.plan import Job, Plan


class Stream:
    def __init__(
        self,
        load: Callable[..., Iterator[Batch]],
        dataset: Dataset,
        split: str,
        plan: Plan,
        device: torch.device,
        augment: Callable[[Batch, Job], Batch],
    ) -> None:
        self.split, self.plan, self.device = split, plan, device
        self.under_way: deque[int] = deque()  # the steps whose jobs the loader has taken
        self.jump(0)
        self.batches = feed(load, dataset, iter(self.next_job, None), device, augment)

    def jump(self, step: int) -> None:
        self.next_step = step
        self.jobs = self.plan.train_jobs(step, sys.maxsize)
        if self.split == "val":
            jobs = self.plan.val_jobs()
            self.jobs = islice(cycle(jobs), step % len(jobs), None)

    def next_job(self) -> Job:
        self.under_way.append(self.next_step)
        self.next_step += 1
        return next(self.jobs)

    def get(self, step: int) -> Batch:
        if step != self.next_step and step not in self.under_way:
            self.jump(step)
        while True:
            batch = next(self.batches)
            if self.under_way.popleft() == step:
                return batch

    def close(self) -> None:
        self.batches.close()
