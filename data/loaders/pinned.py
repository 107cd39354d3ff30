"""`naive`, with pinned memory and a copy that the host does not wait for.

The DataLoader moves each batch into pinned memory in a background thread. The GPU reads that
directly, at the full speed of the bus, so `non_blocking=True` only has to queue the copy. It is
queued on the compute stream, though: the GPU still copies, then computes, in turn.
"""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.workers import worker_options
from feedline.logs import without_gpu


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    without_gpu(device, "nothing is pinned or copied")
    batches = DataLoader(**worker_options(dataset, jobs, workers), pin_memory=True)
    batches.pin_memory &= device.type == "cuda"  # a run on the CPU leaves CUDA alone
    for batch in batches:
        yield batch.to(device, non_blocking=True)
