"""`gpu_decode`, each time with one thing changed. bench.py can race them:

python bench.py 'loaders=[gpu_decode,{name:gpu_decode,_target_:cookbook.untuned.no_turns}]'
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from feedline.data import background, nvjpeg
from feedline.data.batch import Batch, Sample
from feedline.data.dataset import Dataset
from feedline.data.decode import is_ordinary_jpeg
from feedline.data.decoded import Decoded
from feedline.data.loaders import gpu_decode
from feedline.data.plan import Job
from feedline.data.workers import block_to_send, job_options


def no_warm_up(*args: Any, **options: Any) -> Iterator[Batch]:
    """Decoders last as long as the process, so this shows only as the first loader in it."""
    with patch.object(nvjpeg, "warm_up", lambda *_: None):
        yield from gpu_decode.load(*args, **options)


def no_turns(*args: Any, **options: Any) -> Iterator[Batch]:
    """All threads read their files at the same time."""
    with patch.object(gpu_decode, "taking_turns", nullcontext):
        yield from gpu_decode.load(*args, **options)


@cache
def urgent_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def high_priority(*args: Any, **options: Any) -> Iterator[Batch]:
    with patch.object(background, "side_stream", urgent_stream):
        yield from gpu_decode.load(*args, **options)


def dataloader(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int, streams: int
) -> Iterator[Batch]:
    """Worker processes read the files, and send each batch's bytes through shared memory."""
    arrived = {}

    def arriving() -> Iterator[Job]:
        options = job_options(partial(read, dataset), jobs, workers, dataset.decoded_bytes // 4)
        for job, parts in DataLoader(**options):
            for part, contents in zip(dataset.parts(job), parts):
                arrived[part.epoch, part.indices[0]] = contents
            yield job

    def fetch(job: Job) -> Decoded:
        block, lengths, targets = arrived.pop((job.epoch, job.indices[0]))
        files = [file for file in block.split(lengths) if file.numel()]
        images = iter(nvjpeg.decode_jpegs(files, device))
        samples, others = {}, {}
        for index, length, target in zip(job.indices.tolist(), lengths, targets):
            if length and (image := next(images)) is not None:
                samples[index] = Sample(image, target)
            else:
                others[index] = dataset.decode(job.split, index)
        return Decoded.of(samples) + Decoded.of(others).to(device)

    threads = max(1, min(streams, workers))
    gpu_decode.start_decoders(dataset, device, threads)
    yield from background.in_background(fetch, dataset, arriving(), device, threads)


def read(dataset: Dataset, job: Job) -> tuple[Job, list[tuple[Tensor, list[int], Any]]]:
    """For each part: its ordinary JPEGs end to end, each file's length there, and the targets."""
    parts = []
    for part in dataset.parts(job):
        files, targets = zip(*map(dataset.sources[job.split].read, part.indices.tolist()))
        jpegs = [data if is_ordinary_jpeg(data) else b"" for data in files]
        block = block_to_send(sum(map(len, jpegs)), torch.uint8)
        block.numpy().data[:] = b"".join(jpegs)
        parts.append((block, list(map(len, jpegs)), targets))
    return job, parts
