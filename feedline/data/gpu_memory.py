"""Keeps a loader that decodes on the GPU within the memory that the model leaves free.

What the model needs shows only once it has taken some steps. So the first batches are made before
that, and wait on the host while the loader gives back all that it took.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import chain, groupby, islice

import torch

from feedline import machine
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images import nvjpeg
from feedline.data.loaders import pinned
from feedline.data.plan import Job
from feedline.data.uncropped import PART_BYTES
from feedline.logs import log

FIRST_STEPS = 4  # after these, the model has taken the GPU memory that it needs
FOR_LATER = 0.25  # but for this share more, as for validation
NVJPEG_BYTES = 3 << 30  # that its decoders take

Make = Callable[[Iterator[Job], float], Iterator[Batch]]  # takes the jobs, and the bytes to use


def room_on(device: torch.device) -> float:
    """The bytes that a loader may take, beside nvJPEG's."""
    if device.type != "cuda":
        return math.inf
    (free, total), taken = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total - taken
    return min(free / machine.Sharing.ranks_on_gpu, allowed) - FOR_LATER * taken - NVJPEG_BYTES


def threads_within(room: float, dataset: Dataset, batch_size: int) -> float:
    """Each holds whole images and a few batches. Some more batches wait for their steps."""
    images = min(batch_size * dataset.full_bytes, PART_BYTES)
    batch = batch_size * dataset.output_bytes
    return (room - 6 * batch) / (2 * images + 2 * batch)


def after_validation(
    make: Make, dataset: Dataset, jobs: Iterator[Job], room: float
) -> Generator[Batch, None, Iterator[Job]]:
    """Yields any validation that a resumed run begins with, and returns the other jobs.

    Those steps would not show what training needs.
    """
    for split, alike in groupby(jobs, lambda job: job.split):
        if split == "train" or "train" not in dataset.sources:
            return chain(islice(alike, 1), jobs)
        yield from make(alike, room)
    return jobs


def sparingly(
    make: Make, dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    """`make`'s batches, or those of `pinned` if there is no room for it."""
    room = room_on(device)
    if device.type != "cuda":
        yield from make(jobs, room)
        return
    if room > 0:
        jobs = yield from after_validation(make, dataset, jobs, room)
    first = list(islice(jobs, FIRST_STEPS))
    size = max((len(job.indices) for job in first), default=1)
    if threads_within(room, dataset, size) >= 1:
        waiting = deque(batch.to(torch.device("cpu")) for batch in make(iter(first), room))
        nvjpeg.release(device)
        torch.cuda.empty_cache()
        while waiting:
            yield waiting.popleft().to(device)
        first, room = [], min(room, room_on(device))
    if threads_within(room, dataset, size) >= 1:
        yield from make(jobs, room)
    else:
        nvjpeg.release(device)
        log.warning(
            "Too little of the GPU's memory is free to decode there, so the CPU does, as with "
            "loader=pinned. A smaller batch, or accumulate=2, would make room."
        )
        yield from pinned.load(dataset, chain(first, jobs), device, workers)
