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

import numpy as np
import torch
from torch.cuda import Event
from torch.profiler import record_function

from feedline.data import nvjpeg
from feedline.data.background import Fetch, adopt, in_background, mark, stream_pool, thread_count
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.decoded import Decoded
from feedline.data.nvjpeg import Jpeg
from feedline.data.plan import Job
from feedline.data.readers import Readers
from feedline.data.resize import shrink_all
from feedline.notes import log, without_gpu

PIECE_BYTES = 8 << 20  # of pixels: some 14 ImageNet photos
BASELINE_COST, PROGRESSIVE_COST, OTHER_COST = 1, 5, 16  # the time that a pixel takes, roughly


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int, streams: int
) -> Iterator[Batch]:
    without_gpu(device, "the CPU decodes and crops instead of nvJPEG and the fused kernel")
    threads = thread_count(streams, workers)
    with decoding(dataset, device, workers, threads) as decode:
        yield from in_background(decode, dataset, jobs, device, threads)


@contextmanager
def decoding(dataset: Dataset, device: torch.device, workers: int, threads: int) -> Iterator[Fetch]:
    """A decoder, with all that it needs for `threads` threads to call it at once."""
    if not dataset.has_jpegs:
        log.info("There seems to be no JPEG for nvJPEG to decode: the CPU does the work.")
    everyone = threads + max(workers, 1)
    with (
        Readers(dataset, everyone) as readers,
        stream_pool(device, range(threads, everyone)) as pool,
    ):
        yield Decoder(dataset, device, readers, pool)


@dataclass
class Decoder:
    dataset: Dataset
    device: torch.device
    readers: Readers
    cores: Executor

    def __call__(self, job: Job) -> Decoded:
        """A job's samples, uncropped, on the device."""
        return Decoded.joined(map(self.decode, self.dataset.parts(job, shrunk=False)))

    def decode(self, job: Job) -> Decoded:
        piece = max(1, PIECE_BYTES // self.dataset.full_bytes)
        piece = min(piece, math.ceil(len(job.indices) / 4))  # small images need every core too

        def on_cpu(indices: np.ndarray) -> list[Future[Decoded]]:
            pieces = replace(job, indices=indices).parts(piece)
            return [self.cores.submit(self.in_process, each) for each in pieces]

        def hybrid(files: list[Jpeg]) -> list[Future[tuple[Decoded, Event | None]]]:
            pieces = (files[start : start + piece] for start in range(0, len(files), piece))
            return [self.cores.submit(self.on_own_stream, each) for each in pieces]

        with self.readers.borrow() as reader:
            with record_function("read"):
                jpegs = reader.read(job, self.on_gpu) if self.dataset.has_jpegs else []
            taken = [file.sample for file in jpegs]
            others = on_cpu(np.setdiff1d(job.indices, taken))
            started = hybrid([file for file in jpegs if file.progressive])
            baseline = [file for file in jpegs if not file.progressive]
            if nvjpeg.has_engines(self.device):
                decoded = self.with_nvjpeg(baseline)
            else:
                decoded, started = Decoded.of({}), started + hybrid(baseline)
            for part, ready in map(Future.result, started):
                adopt(part.blocks, ready)
                decoded += part

        others += on_cpu(np.setdiff1d(taken, decoded.rows["index"]))  # what nvJPEG refused
        return decoded + Decoded.joined(future.result().to(self.device) for future in others)

    def with_nvjpeg(self, files: list[Jpeg]) -> Decoded:
        cost = PROGRESSIVE_COST if files and files[0].progressive else BASELINE_COST
        decoded = Decoded.of(nvjpeg.decode(files, self.device), cost)
        return shrink_all(decoded, self.dataset.max_side)

    def on_own_stream(self, files: list[Jpeg]) -> tuple[Decoded, Event | None]:
        return self.with_nvjpeg(files), mark(self.device)

    def in_process(self, job: Job) -> Decoded:
        with self.readers.borrow() as reader, record_function("decode on the CPU"):
            decoded = reader.decode(job, self.on_gpu)
        decoded.rows["cost"] = OTHER_COST
        return decoded

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"
