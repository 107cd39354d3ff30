"""Sends each file to the fastest decoder that can take it, within the GPU memory that is free.

`Decoding` has the decoders. `within_gpu_memory` decides how much memory they may take.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import chain, groupby, islice
from threading import Semaphore
from typing import Annotated

import torch
from pydantic import Field
from torch.cuda import Event
from torch.profiler import record_function
from torch.utils.data import DataLoader

from feedline import machine
from feedline.data import uncropped
from feedline.data.background import stream_pool, use_on_current_stream
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images import nvjpeg
from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import BASELINE, PROGRESSIVE, Encoded, shares_of_kinds
from feedline.data.plan import Job
from feedline.data.readers import Readers
from feedline.data.sources import Storage
from feedline.data.transfer import latest_event
from feedline.data.workers import worker_options
from feedline.logs import log

STREAMS = 6  # batches made at once
PIECE_BYTES = 8 << 20  # of pixels: some 14 ImageNet photos
SLOW_FILES = 64  # that one reader waits for together
FIRST_STEPS = 4  # after these, the model has taken the GPU memory that it needs
FOR_LATER = 1.25  # but it may take this many times as much, as for validation
NVJPEG_BYTES = 3 << 30  # that its decoders take

Streams = Annotated[int, Field(ge=1, le=32)]
Make = Callable[[Iterator[Job], float], Iterator[Batch]]  # takes the jobs, and the bytes to use


class Decoding(ExitStack):
    """The decoders that suit the data and the device. Its processes end with the `with` block."""

    def __init__(self, dataset: Dataset, device: torch.device, workers: int, streams: int) -> None:
        super().__init__()
        self.dataset, self.device, self.workers = dataset, device, workers
        self.piece = max(1, PIECE_BYTES // dataset.full_bytes)
        self.shares = shares_of_kinds(dataset.info) * (dataset.transform is None)
        has_jpegs = self.shares[BASELINE] + self.shares[PROGRESSIVE] > 0
        self.backends = nvjpeg.backends(device) if has_jpegs else []
        if device.type == "cuda" and dataset.transform is not None:
            log.info("augment.transform runs on the CPU, so the CPU decodes too.")
        elif device.type == "cuda" and has_jpegs and not self.backends:
            log.warning("This torchcodec has no nvJPEG that works here, so the CPU decodes.")
        self.threads = max(1, min(streams, workers))
        # With all cores decoding, the loop's own threads would wait for one.
        self.hybrid_turn = Semaphore(max(1, workers * 7 // 8))
        everyone = self.threads + max(workers, 1)
        self.readers = self.enter_context(Readers(dataset, everyone))
        self.cores = self.enter_context(stream_pool(device, range(self.threads, everyone)))

    def __call__(self, job: Job) -> Decoded:
        """Decode a job's samples, uncropped, onto the device."""
        return Decoded.joined(map(self.decode, uncropped.parts(self.dataset, job, shrunk=False)))

    def decode(self, job: Job) -> Decoded:
        """Decode one part of a job with all the decoders at once. The CPU takes what they leave."""
        if nvjpeg.ENGINES not in self.backends:
            return self.upload(self.start_on_cpu(job))
        # With masks to decode, or on slow storage, one reader would take several steps' time.
        size = self.piece if self.dataset.has_mask else SLOW_FILES if Storage.slow else None
        files = self.read_in_parts(job, size) if size else self.read(job)
        baseline, progressive = files.of_kind(BASELINE), files.of_kind(PROGRESSIVE)
        jpegs = [*baseline.rows["index"], *progressive.rows["index"]]
        others = self.start_on_cpu(job.without(jpegs))
        hybrid = [self.cores.submit(self.on_own_stream, p) for p in progressive.parts(self.piece)]
        decoded = self.on_gpu(baseline, nvjpeg.ENGINES)
        for part, ready in map(Future.result, hybrid):
            use_on_current_stream(part.blocks, ready)
            decoded += part
        decoded += self.upload(others)
        return decoded + self.upload(self.start_on_cpu(job.without(decoded.rows["index"])))

    def read(self, job: Job, pngs: bool = False) -> Encoded:
        """Read those of a job's files that a GPU can decode, into pinned memory.

        From any other memory, a call to the engines holds up the other threads.
        """
        with self.readers.borrow() as reader, record_function("read"):
            return reader.read(job, pngs, pin=self.device.type == "cuda")

    def read_in_parts(self, job: Job, size: int, pngs: bool = False) -> Encoded:
        """Do as `read` with several readers at once, which get `size` files each."""
        return Encoded.joined(self.cores.map(partial(self.read, pngs=pngs), job.parts(size)))

    def on_gpu(self, jpegs: Encoded, backend: int) -> Decoded:
        """Decode JPEGs with that backend of nvJPEG."""
        return self.completed(
            nvjpeg.decode(jpegs, backend, self.device, self.dataset.scoring), jpegs
        )

    def completed(self, decoded: Decoded, files: Encoded) -> Decoded:
        """Shrink the images that the GPU has decoded to `max_side`, and add any masks."""
        decoded = uncropped.shrink_all(decoded, self.dataset.max_side)
        return files.with_masks(decoded) if self.dataset.has_mask else decoded

    def on_own_stream(self, jpegs: Encoded) -> tuple[Decoded, Event | None]:
        """Decode JPEGs on the hybrid path. Also return the event that follows that work."""
        with self.hybrid_turn:
            return self.on_gpu(jpegs, nvjpeg.HYBRID), latest_event(self.device)

    def start_on_cpu(self, job: Job) -> list[Future[Decoded]]:
        """Deal a job out to the cores in small pieces, and do not wait for them."""
        size = min(self.piece, math.ceil(len(job.indices) / 4))  # small images need every core too
        return [self.cores.submit(self.on_cpu, piece) for piece in job.parts(max(size, 1))]

    def on_cpu(self, job: Job) -> Decoded:
        """Decode a job's samples in a reader's process."""
        with self.readers.borrow() as reader, record_function("decode on the CPU"):
            return reader.decode(job, pin=self.device.type == "cuda")

    def upload(self, pieces: Iterable[Future[Decoded]]) -> Decoded:
        """Wait for each piece from the cores, and move it to the device."""
        return Decoded.joined(piece.result().to(self.device) for piece in pieces)


def room_on(device: torch.device, growth: float = 1.0) -> float:
    """Return the bytes of the device's memory that a loader may take, beside nvJPEG's.

    The model will need `growth` times what it has taken so far.
    """
    if device.type != "cuda":
        return math.inf
    (free, total), taken = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total - taken
    for_model = (FOR_LATER * growth - 1) * taken
    return min(free / machine.Sharing.ranks_on_gpu, allowed) - for_model - NVJPEG_BYTES


def growth_after(dataset: Dataset, jobs: list[Job]) -> float:
    """Return how many times larger than these jobs' crops image_size_schedule will make them."""
    if not dataset.sizes or not jobs:
        return 1.0
    sizes = [*dataset.sizes.values(), jobs[0].size]
    return max(map(dataset.pixels_at, sizes)) / dataset.pixels_at(jobs[0].size)


def threads_within(room: float, dataset: Dataset, batch_size: int) -> float:
    """Return how many threads that make batches fit in `room` bytes.

    Each holds whole images and a few batches. Some more batches wait for their steps.
    """
    images = min(batch_size * dataset.full_bytes, uncropped.PART_BYTES)
    batch = batch_size * dataset.output_bytes
    return (room - 6 * batch) / (2 * images + 2 * batch)


def after_validation(
    make: Make, dataset: Dataset, jobs: Iterator[Job], room: float
) -> Generator[Batch, None, Iterator[Job]]:
    """Yield any validation that a resumed run begins with, and return the other jobs.

    Those steps would not show what training needs.
    """
    for split, alike in groupby(jobs, lambda job: job.split):
        if split == "train" or "train" not in dataset.sources:
            return chain(islice(alike, 1), jobs)
        yield from make(alike, room)
    return jobs


def within_gpu_memory(
    make: Make, dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    """Yield `make`'s batches or, if the model leaves no room for it, make them as `pinned` does.

    What the model needs shows only once it has taken some steps. So the first batches are made
    before that, and wait on the host while the loader gives back all that it took.
    """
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
        first, room = [], min(room, room_on(device, growth_after(dataset, first)))
    if threads_within(room, dataset, size) >= 1:
        yield from make(jobs, room)
    else:
        nvjpeg.release(device)
        log.warning(
            "Too little of the GPU's memory is free to decode there, so the CPU does, as with "
            "loader=pinned. A smaller batch, or accumulate=2, would make room."
        )
        options = worker_options(dataset, chain(first, jobs), workers)
        for batch in DataLoader(**options, pin_memory=True):
            yield batch.to(device, non_blocking=True)
