"""The baseline: workers make float batches, and the loop copies each one and waits.

A GPU cannot read ordinary, pageable memory. The driver moves the batch piece by piece through a
small buffer of its own, and the host can queue no other work until that is over.
"""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.workers import worker_options


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    for batch in DataLoader(**worker_options(dataset, jobs, workers)):
        yield batch.to(device)
