"""A `collate_fn` that creates the batch directly on this rank's device.

Under DDP that is safe, as long as it runs in the rank's own process. Given to a DataLoader that
has workers, it would run in them: a forked worker cannot use CUDA at all, and a spawned one needs
a CUDA context of its own. So the workers only fetch the samples, and the rank collates them.
"""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.workers import worker_options
from feedline.notes import without_gpu


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    without_gpu(device, "the batch is created on the CPU")

    def collate_fn(samples: Batch) -> Batch:
        images = torch.empty_like(samples.images, device=device)
        targets = torch.empty_like(samples.targets, device=device)
        images.copy_(samples.images, non_blocking=True)
        targets.copy_(samples.targets, non_blocking=True)
        return Batch(images, targets, samples.skipped)

    # A job's samples arrive in one block of shared memory: one each would use up the open files.
    yield from map(collate_fn, DataLoader(**worker_options(dataset, jobs, workers)))
