"""A `collate_fn` that takes a list of samples, and creates their batch on this rank's device.

Under DDP that is safe, as long as it runs in the rank's own process. Given to a DataLoader that
has workers, it would run in them: a forked worker cannot use CUDA at all, and a spawned one needs
a CUDA context of its own. So the workers only prepare samples, and the rank collates them.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.samples import Sample
from feedline.data.transfer import in_one_block
from feedline.data.workers import job_options
from feedline.logs import without_gpu


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    without_gpu(device, "the batch is created on the CPU")
    options = job_options(partial(prepare_samples, dataset), jobs, workers, dataset.output_bytes)
    # `tuple` passes a worker's result on as it is. The default would make a tensor of each array.
    for samples, lists, skipped in DataLoader(**options, collate_fn=tuple):
        yield Batch.of(collate_on(device, samples) | lists, skipped)


def prepare_samples(
    dataset: Dataset, job: Job
) -> tuple[list[Sample], dict[str, Any], dict[int, str]]:
    """Decode and crop a job's samples, in a worker.

    Each tensor that is sent to the rank holds a file open, and a few batches of them would pass
    the usual limit. So the images and masks share one piece of memory, and the rest are arrays.
    """
    samples, skipped = dataset.prepare(job)
    lists = dataset.pop_lists(samples)
    return in_one_block(samples), lists, skipped


def collate_on(device: torch.device, samples: list[Sample]) -> dict[str, Any]:
    """Stack each field of the samples, and each view, on the device. This runs in the rank."""
    return tree_map(partial(stack_on, device), *samples)


def stack_on(device: torch.device, *values: Any) -> Tensor:
    """Stack one field. A batch of images never exists on the host: each goes to its own row."""
    first = values[0]
    if isinstance(first, np.ndarray):  # such as targets, which are too small for a copy each
        return torch.from_numpy(np.stack(values)).to(device, non_blocking=True)
    rows = torch.empty(len(values), *first.shape, dtype=first.dtype, device=device)
    for row, value in zip(rows, values):
        row.copy_(value, non_blocking=True)
    return rows
