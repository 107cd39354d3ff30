"""A `collate_fn` that takes a list of samples, and creates their batch on this rank's device.

Under DDP that is safe, as long as it runs in the rank's own process. Given to a DataLoader that
has workers, it would run in them: a forked worker cannot use CUDA at all, and a spawned one needs
a CUDA context of its own. So the workers only prepare samples, and the rank collates them.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from feedline.data.batch import Batch, Sample
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.transfer import block_to_send
from feedline.data.workers import job_options
from feedline.logs import log, without_gpu

from . import pinned


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    without_gpu(device, "the batch is created on the CPU")
    if type(dataset) is not Dataset:
        log.info("Fields, masks and views are collated in the workers, as under loader=pinned.")
        yield from pinned.load(dataset, jobs, device, workers)
        return
    collate_fn = partial(collate_on, device)
    options = job_options(partial(prepare_samples, dataset), jobs, workers, dataset.output_bytes)
    yield from map(collate_fn, DataLoader(**options))


def collate_on(device: torch.device, samples: list[Sample]) -> Batch:
    """Runs in the rank. The batch never exists on the host: each sample goes to its own row."""
    images = torch.empty(len(samples), *samples[0].image.shape, device=device)
    for row, sample in zip(images, samples):
        row.copy_(sample.image, non_blocking=True)
    targets = torch.tensor([sample.target for sample in samples]).to(device, non_blocking=True)
    skipped = {row: sample.skipped for row, sample in enumerate(samples) if sample.skipped}
    return Batch(images, targets, skipped)


def prepare_samples(dataset: Dataset, job: Job) -> list[Sample]:
    """Runs in a worker.

    Each tensor that is sent to the rank holds a file open, and a few batches of them would pass
    the usual limit. So the images share one piece of memory, and the targets are plain numbers.
    """
    shape, samples = dataset.shapes[job.split], []
    memory = block_to_send(len(job.indices) * math.prod(shape), torch.float32)
    for place, (image, target, skipped) in zip(memory.view(-1, *shape), dataset.prepare(job)):
        numbers: Any = np.asarray(target).tolist()
        samples.append(Sample(place.copy_(image), numbers, skipped))
    return samples
