"""A loader and the batch augmentation as one stream of batches, and its division into epochs."""

import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import tee

import torch

from feedline import heartbeat
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job


def feed(
    load: Callable[[Dataset, Iterator[Job], torch.device], Iterator[Batch]],
    dataset: Dataset,
    jobs: Iterator[Job],
    device: torch.device,
    augment: Callable[[Batch, Job], Batch],
) -> Generator[Batch, None, None]:
    """A finished batch for each job. Closing this generator ends the loader's workers."""

    def finish(batch: Batch, job: Job) -> Batch:
        heartbeat.beat()
        return augment(batch, job)

    ahead, behind = tee(jobs)  # the loader takes a job some time before its batch arrives
    # A DataLoader stops its workers once nothing refers to it. So no variable holds the loader
    # (on Python 3.12.3, closing a generator frees nothing), and an error's frames are emptied.
    try:
        yield from map(finish, load(dataset, ahead, device), behind)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


@dataclass
class Batches:
    """The training or the validation part of a run's stream. Each `for` over it is one epoch.

    The two share one loader, so that its workers start once and load ahead past an epoch's end.
    """

    split: str
    stream: Iterator[tuple[Job, Batch]]
    lengths: Iterator[int]  # of the epochs
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # times each wait

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(next(self.lengths)):
            with self.waiting():
                job, batch = next(self.stream)
            if job.split != self.split:
                raise RuntimeError("Take train_batches and val_batches in turn, each to its end.")
            yield batch
