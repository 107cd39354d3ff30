"""`pinned`, with the next batch copied on a side stream while this one is trained on.

Work on one stream runs in order; work on two may overlap. That brings two hazards, and each has
its `wait_stream` below. Both make the GPU wait, never the host.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch.utils.data import DataLoader

from feedline.data.background import side_stream
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.workers import worker_options
from feedline.logs import without_gpu


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    options = worker_options(dataset, jobs, workers)
    if without_gpu(device, "there is no copy to overlap"):
        yield from DataLoader(**options)
        return

    compute, copy = torch.cuda.current_stream(device), side_stream(device, 0)
    previous = None
    try:
        for pinned in DataLoader(**options, pin_memory=True):
            # Hazard 1: the step must not read the previous batch before it has arrived.
            compute.wait_stream(copy)
            batch = pinned.map(partial(torch.empty_like, device=device))
            # Hazard 2: that memory may have held an older batch, whose step is still queued.
            copy.wait_stream(compute)
            with torch.cuda.stream(copy):
                batch.copy_(pinned, non_blocking=True)
            if previous is not None:
                yield previous  # its step runs beside the copy that has just been queued
            previous = batch
    finally:
        compute.wait_stream(copy)  # for the last copy, also when the loop ends early
    if previous is not None:
        yield previous
