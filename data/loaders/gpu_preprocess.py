"""Workers only decode. One fused kernel then crops, resizes, flips and normalises the batch.

The images travel as uint8, at full resolution, end to end in one buffer: one copy moves them all.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import tee

import torch
from torch.utils.data import DataLoader

from feedline.data import uncropped
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.decoded import Decoded
from feedline.data.plan import Job
from feedline.data.transfer import block_to_send
from feedline.data.workers import job_options
from feedline.logs import without_gpu


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    on_gpu = not without_gpu(device, "PyTorch does the fused kernel's work on the CPU")
    jobs, ahead = tee(jobs)
    parts = (part for job in ahead for part in uncropped.parts(dataset, job))
    options = job_options(partial(decode, dataset), parts, workers, dataset.decoded_bytes)

    def from_workers() -> Generator[Decoded, None, None]:  # closing it ends the workers
        yield from DataLoader(**options, pin_memory=on_gpu)

    with closing(from_workers()) as decoded:
        for job in jobs:
            yield uncropped.make_batch(dataset, job, lambda _part: next(decoded).to(device))


def decode(dataset: Dataset, job: Job) -> Decoded:
    """Decode a job's images in a worker, and pack the parts that its crops need into one block."""
    decoded = uncropped.needed(dataset, job, uncropped.decode_all(dataset, job))
    return decoded.packed_into(block_to_send(int(decoded.lengths().sum()), dataset.dtype))
