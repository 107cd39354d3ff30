"""`gpu_decode`, each time with one thing changed. bench.py can race them:

python bench.py 'loaders=[gpu_decode,{name:gpu_decode,_target_:cookbook.untuned.read_in_threads}]'
"""

import threading
from collections.abc import Iterator
from functools import cache, partial
from itertools import tee
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchcodec.decoders import decode_jpeg

from feedline.data import background, readers, uncropped
from feedline.data.batch import Batch, Sample
from feedline.data.dataset import Dataset
from feedline.data.images import nvjpeg
from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import Jpegs
from feedline.data.loaders import gpu_decode
from feedline.data.plan import Job
from feedline.data.readers import read_jpegs
from feedline.data.workers import block_to_send, job_options

NO_BLOCK = torch.empty(
    0, dtype=torch.uint8
)  # with no room in it, every file comes back in an array


# Earlier releases offered these two as variants. Both are now what gpu_decode does.
no_warm_up = high_priority = gpu_decode.load


@cache
def plain_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def normal_priority(*args: Any, **options: Any) -> Iterator[Batch]:
    with patch.object(background, "side_stream", plain_stream):
        yield from gpu_decode.load(*args, **options)


def tensor_per_image(*args: Any, **options: Any) -> Iterator[Batch]:
    """Decodes through torchcodec's own function, which takes and gives a list of tensors."""
    turns = threading.Semaphore(2)  # as many decoders as gpu_decode has

    def decode(files: Jpegs, backend: int, device: torch.device) -> Decoded:
        if not len(files.rows):
            return Decoded.of({})
        places = files.rows[["start", "length"]].tolist()
        contents = [files.content[start : start + length] for start, length in places]
        with turns:
            images = decode_jpeg(contents, device=device)
        samples = map(Sample, images, files.rows["target"])
        return Decoded.of(dict(zip(files.rows["index"].tolist(), samples)))

    with patch.object(nvjpeg, "decode", decode):
        yield from gpu_decode.load(*args, **options)


class ThreadReader:
    """Reads in the thread that asks. One at a time is quicker than all fighting for the GIL."""

    turn = threading.Lock()

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def read(self, job: Job) -> Jpegs:
        with self.turn:
            return as_jpegs(*read_jpegs(self.dataset, job, NO_BLOCK))

    def decode(self, job: Job, pin: bool) -> Decoded:
        return uncropped.decode_all(self.dataset, job)

    def close(self) -> None:
        """There is no process to end."""


def read_in_threads(*args: Any, **options: Any) -> Iterator[Batch]:
    with patch.object(readers, "Reader", ThreadReader):
        yield from gpu_decode.load(*args, **options)


def dataloader(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int, streams: int
) -> Iterator[Batch]:
    """A DataLoader reads the files. It sends each batch's bytes in new shared memory."""
    arrived = {}

    def arriving(jobs: Iterator[Job]) -> Iterator[Job]:
        jobs, ahead = tee(jobs)
        parts = (part for job in ahead for part in uncropped.parts(dataset, job, shrunk=False))
        options = job_options(partial(read, dataset), parts, workers, dataset.decoded_bytes // 4)
        contents = iter(DataLoader(**options))
        for job in jobs:
            for part in uncropped.parts(dataset, job, shrunk=False):
                arrived[part.split, part.epoch, part.indices[0]] = next(contents)
            yield job

    class Collector(ThreadReader):
        def read(self, job: Job) -> Jpegs:
            return arrived.pop((job.split, job.epoch, job.indices[0]))

    with patch.object(readers, "Reader", Collector):
        yield from gpu_decode.load(dataset, arriving(jobs), device, workers, streams)


def read(dataset: Dataset, job: Job) -> Jpegs:
    """What a worker of that DataLoader does."""
    files = as_jpegs(*read_jpegs(dataset, job, NO_BLOCK))
    return Jpegs(files.rows, block_to_send(len(files.content), torch.uint8).copy_(files.content))


def as_jpegs(rows: np.ndarray, content: np.ndarray | None) -> Jpegs:
    return Jpegs(rows, NO_BLOCK if content is None else torch.from_numpy(content))
