"""Each file goes to the fastest decoder that can take it, and the fused kernel does the rest.

    baseline JPEG      the GPU's JPEG engines, a whole batch in one call
    progressive JPEG   nvJPEG's hybrid path: Huffman decoding on a core, and the rest on the GPU
    anything else      the CPU, in a reader's process

All three work at once. The last two keep a core busy, so their files are dealt out in small pieces
to a pool with a thread for each core. On a GPU without engines, so are the baseline JPEGs.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch.cuda import Event
from torch.profiler import record_function

from feedline import keys
from feedline.data import uncropped
from feedline.data.background import Fetch, adopt, in_background, stream_pool, thread_count
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images import nvjpeg
from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import Jpegs
from feedline.data.plan import Job
from feedline.data.readers import Readers
from feedline.data.transfer import latest_mark
from feedline.logs import log, without_gpu

Streams = Annotated[int, Field(ge=1, le=32)]
STREAMS = 6  # batches made at once
PIECE_BYTES = 8 << 20  # of pixels: some 14 ImageNet photos
BASELINE_COST, PROGRESSIVE_COST, OTHER_COST = 1, 5, 16  # the time that a pixel takes, roughly


@keys.checked
def load(
    dataset: Dataset,
    jobs: Iterator[Job],
    device: torch.device,
    workers: int,
    streams: Streams = STREAMS,
) -> Iterator[Batch]:
    without_gpu(device, "the CPU decodes and crops instead of nvJPEG and the fused kernel")
    threads = thread_count(streams, workers)
    with decoding(dataset, device, workers, threads) as decode:
        yield from in_background(decode, dataset, jobs, device, threads)


@contextmanager
def decoding(dataset: Dataset, device: torch.device, workers: int, threads: int) -> Iterator[Fetch]:
    """A decoder, with all that it needs for `threads` threads to call it at once."""
    has_jpegs = dataset.survey.has_jpegs
    backends = nvjpeg.backends(device) if has_jpegs and dataset.transform is None else []
    if device.type == "cuda" and dataset.transform is not None:
        log.info("augment.transform runs on the CPU, so the CPU decodes too.")
    elif device.type == "cuda" and not has_jpegs:
        log.info("There seem to be no JPEGs, so the CPU decodes.")
    elif device.type == "cuda" and not backends:
        log.warning("This torchcodec has no nvJPEG that works here, so the CPU decodes.")
    everyone = threads + max(workers, 1)
    with (
        Readers(dataset, everyone) as readers,
        stream_pool(device, range(threads, everyone)) as pool,
    ):
        yield Decoding(dataset, device, backends, readers, pool)


@dataclass
class Decoding:
    dataset: Dataset
    device: torch.device
    backends: list[int]  # of nvJPEG
    readers: Readers
    cores: Executor

    def __call__(self, job: Job) -> Decoded:
        """A job's samples, uncropped, on the device."""
        return Decoded.joined(map(self.decode, uncropped.parts(self.dataset, job, shrunk=False)))

    def decode(self, job: Job) -> Decoded:
        piece = max(1, PIECE_BYTES // self.dataset.full_bytes)
        piece = min(piece, math.ceil(len(job.indices) / 4))  # small images need every core too

        def start_on_cpu(indices: np.ndarray) -> list[Future[Decoded]]:
            pieces = replace(job, indices=indices).parts(piece)
            return [self.cores.submit(self.on_cpu, each) for each in pieces]

        if not self.backends:
            return self.upload(start_on_cpu(job.indices))
        jpegs = self.read(job)
        others = start_on_cpu(np.setdiff1d(job.indices, jpegs.rows["index"]))
        slow = jpegs.rows["progressive"] | (nvjpeg.ENGINES not in self.backends)
        hybrid = [self.cores.submit(self.on_own_stream, each) for each in jpegs[slow].parts(piece)]
        decoded = self.on_gpu(jpegs[~slow], nvjpeg.ENGINES)
        for part, ready in map(Future.result, hybrid):
            adopt(part.blocks, ready)
            decoded += part
        refused = np.setdiff1d(jpegs.rows["index"], decoded.rows["index"])
        return decoded + self.upload(others + start_on_cpu(refused))

    def read(self, job: Job) -> Jpegs:
        """Into pinned memory. From any other, a call to the engines holds up the other threads."""
        with self.readers.borrow() as reader, record_function("read"):
            return reader.read(job).copy(pin=self.device.type == "cuda")

    def on_gpu(self, jpegs: Jpegs, backend: int) -> Decoded:
        decoded = nvjpeg.decode(jpegs, backend, self.device)
        progressive = np.isin(decoded.rows["index"], jpegs.rows["index"][jpegs.rows["progressive"]])
        decoded.rows["cost"] = np.where(progressive, PROGRESSIVE_COST, BASELINE_COST)
        return uncropped.shrink_all(decoded, self.dataset.max_side)

    def on_own_stream(self, jpegs: Jpegs) -> tuple[Decoded, Event | None]:
        return self.on_gpu(jpegs, nvjpeg.HYBRID), latest_mark(self.device)

    def on_cpu(self, job: Job) -> Decoded:
        with self.readers.borrow() as reader, record_function("decode on the CPU"):
            decoded = reader.decode(job, pin=self.device.type == "cuda")
        decoded.rows["cost"] = OTHER_COST
        return decoded

    def upload(self, pieces: list[Future[Decoded]]) -> Decoded:
        return Decoded.joined(piece.result().to(self.device) for piece in pieces)
