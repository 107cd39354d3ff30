"""Each file goes to the fastest decoder that can take it, and the fused kernel does the rest.

    baseline JPEG      the GPU's JPEG engines, a whole batch in one call
    progressive JPEG   nvJPEG's hybrid path: Huffman decoding on a core, and the rest on the GPU
    anything else      the CPU, in a reader's process

All three work at once. The last two keep a core busy, so their files are dealt out in small pieces
to a pool with a thread for each core. Where the cores would have to take many files, as with PNGs
or on a GPU without engines, bulk.py lets the GPU help them.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import chain
from threading import Semaphore
from typing import Annotated

import torch
from pydantic import Field
from torch.cuda import Event
from torch.profiler import record_function

from feedline import keys
from feedline.data import gpu_memory, uncropped
from feedline.data.background import Fetch, adopt, in_background, stream_pool
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images import nvjpeg
from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import BASELINE, PNG, PROGRESSIVE, Encoded, shares_of_kinds
from feedline.data.plan import Job
from feedline.data.readers import Readers
from feedline.data.sources.in_flight import Storage
from feedline.data.transfer import latest_mark
from feedline.logs import log, without_gpu

Streams = Annotated[int, Field(ge=1, le=32)]
STREAMS = 6  # batches made at once
PIECE_BYTES = 8 << 20  # of pixels: some 14 ImageNet photos
SLOW_FILES = 64  # that one reader waits for together


@keys.checked
def load(
    dataset: Dataset,
    jobs: Iterator[Job],
    device: torch.device,
    workers: int,
    streams: Streams = STREAMS,
) -> Iterator[Batch]:
    without_gpu(device, "the CPU decodes and crops instead of nvJPEG and the fused kernel")
    with Decoding(dataset, device, workers, streams) as decoding:
        yield from gpu_memory.sparingly(decoding.batches, dataset, jobs, device, workers)


def uncached(decode: Fetch, job: Job) -> Decoded:
    return decode(job)


class Decoding(ExitStack):
    """The decoders that suit the data and the device. Its processes end with the `with` block."""

    def __init__(self, dataset: Dataset, device: torch.device, workers: int, streams: int) -> None:
        super().__init__()
        self.dataset, self.device, self.workers = dataset, device, workers
        self.piece = max(1, PIECE_BYTES // dataset.full_bytes)
        self.shares = shares_of_kinds(dataset.survey) * (dataset.transform is None)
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

    def batches(
        self, jobs: Iterator[Job], room: float, fetch: Callable[..., Decoded] = uncached
    ) -> Iterator[Batch]:
        """Within `room` bytes of the GPU. A cache's `fetch` decodes only what it lacks."""
        if not (first := next(jobs, None)):
            return
        jobs, batch_size = chain([first], jobs), len(first.indices)
        if self.shares[PNG] or (self.backends and nvjpeg.ENGINES not in self.backends):
            from feedline.data import bulk

            if helper := bulk.helper_for(self, batch_size, room):
                yield from helper.batches(jobs, fetch)
                return
        fitting = gpu_memory.threads_within(room, self.dataset, batch_size)
        threads = max(1, int(min(self.threads, fitting)))
        yield from in_background(partial(fetch, self), self.dataset, jobs, self.device, threads)

    def __call__(self, job: Job) -> Decoded:
        """A job's samples, uncropped, on the device."""
        return Decoded.joined(map(self.decode, uncropped.parts(self.dataset, job, shrunk=False)))

    def decode(self, job: Job) -> Decoded:
        if nvjpeg.ENGINES not in self.backends:
            return self.upload(self.start_on_cpu(job))
        # On slow storage, one reader alone would take several steps' time.
        files = self.read_in_parts(job, SLOW_FILES) if Storage.slow else self.read(job)
        baseline, progressive = files.of_kind(BASELINE), files.of_kind(PROGRESSIVE)
        jpegs = [*baseline.rows["index"], *progressive.rows["index"]]
        others = self.start_on_cpu(job.without(jpegs))
        hybrid = [self.cores.submit(self.on_own_stream, p) for p in progressive.parts(self.piece)]
        decoded = self.on_gpu(baseline, nvjpeg.ENGINES)
        for part, ready in map(Future.result, hybrid):
            adopt(part.blocks, ready)
            decoded += part
        decoded += self.upload(others)
        return decoded + self.upload(self.start_on_cpu(job.without(decoded.rows["index"])))

    def read(self, job: Job, pngs: bool = False) -> Encoded:
        """Into pinned memory. From any other, a call to the engines holds up the other threads."""
        with self.readers.borrow() as reader, record_function("read"):
            return reader.read(job, pngs, pin=self.device.type == "cuda")

    def read_in_parts(self, job: Job, size: int, pngs: bool = False) -> Encoded:
        """Several readers at once, with `size` files each."""
        return Encoded.joined(self.cores.map(partial(self.read, pngs=pngs), job.parts(size)))

    def on_gpu(self, jpegs: Encoded, backend: int) -> Decoded:
        decoded = nvjpeg.decode(jpegs, backend, self.device, self.dataset.scoring)
        return uncropped.shrink_all(decoded, self.dataset.max_side)

    def on_own_stream(self, jpegs: Encoded) -> tuple[Decoded, Event | None]:
        with self.hybrid_turn:
            return self.on_gpu(jpegs, nvjpeg.HYBRID), latest_mark(self.device)

    def start_on_cpu(self, job: Job) -> list[Future[Decoded]]:
        size = min(self.piece, math.ceil(len(job.indices) / 4))  # small images need every core too
        return [self.cores.submit(self.on_cpu, piece) for piece in job.parts(max(size, 1))]

    def on_cpu(self, job: Job) -> Decoded:
        with self.readers.borrow() as reader, record_function("decode on the CPU"):
            return reader.decode(job, pin=self.device.type == "cuda")

    def upload(self, pieces: Iterable[Future[Decoded]]) -> Decoded:
        return Decoded.joined(piece.result().to(self.device) for piece in pieces)
