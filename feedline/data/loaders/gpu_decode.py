"""The CPU only reads bytes. nvJPEG decodes them, and the fused kernel does the rest.

`decode_jpeg` blocks until its stream is idle, so it is called from background threads, each with
a stream of its own, and a process to read for it. Files that nvJPEG cannot take go to CPU threads,
which work at the same time.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial

import torch
from torch.profiler import record_function

from feedline.data import nvjpeg
from feedline.data.background import Fetch, in_background, thread_count, thread_pool
from feedline.data.batch import Batch, Sample
from feedline.data.dataset import Dataset
from feedline.data.decoded import Decoded
from feedline.data.plan import Job
from feedline.data.readers import Readers
from feedline.notes import log, without_gpu


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int, streams: int
) -> Iterator[Batch]:
    without_gpu(device, "the CPU decodes and crops instead of nvJPEG and the fused kernel")
    threads = thread_count(streams, workers)
    with decoding(dataset, device, workers, threads) as decode:
        yield from in_background(decode, dataset, jobs, device, threads)


@contextmanager
def decoding(dataset: Dataset, device: torch.device, workers: int, threads: int) -> Iterator[Fetch]:
    """`decode_on_device`, with all that it needs for `threads` threads to call it at once."""
    if not dataset.has_jpegs:
        log.info("There seems to be no baseline JPEG for nvJPEG to decode: the CPU does the work.")
    elif device.type == "cuda":
        nvjpeg.warm_up(device, threads, dataset.decoded_bytes)
    with Readers(dataset.sources, threads) as readers, thread_pool(workers) as cpu:
        yield partial(decode_on_device, dataset, device, readers, cpu)


def decode_on_device(
    dataset: Dataset, device: torch.device, readers: Readers, cpu: Executor, job: Job
) -> Decoded:
    """A job's samples at full size on `device`."""
    on_cpu = partial(dataset.decode, job.split)
    with readers.borrow() as reader:
        with record_function("read"):
            files, targets = reader.read(job)
        others = {i: cpu.submit(on_cpu, i) for i in job.indices.tolist() if i not in targets}
        with record_function("decode"):
            images = nvjpeg.decode_jpegs(files, device)

    samples = {}
    for (index, target), image in zip(targets.items(), images, strict=True):
        if image is None:
            others[index] = cpu.submit(on_cpu, index)
        else:
            samples[index] = Sample(image, target)
    from_cpu = {index: future.result() for index, future in others.items()}
    return Decoded.of(samples) + Decoded.of(from_cpu).to(device)
