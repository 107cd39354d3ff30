"""The CPU only reads bytes. nvJPEG decodes them, and the fused kernel does the rest.

`decode_jpeg` blocks until its stream is idle, so it is called from background threads, each with
a stream of its own. Files that nvJPEG cannot take go to CPU threads, which work at the same time.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.profiler import record_function

from feedline.data import nvjpeg
from feedline.data.background import in_background, taking_turns, thread_pool
from feedline.data.batch import Batch, Sample, Target
from feedline.data.dataset import Dataset
from feedline.data.decode import is_ordinary_jpeg
from feedline.data.decoded import Decoded
from feedline.data.plan import Job
from feedline.notes import log, without_gpu


def load(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int, streams: int
) -> Iterator[Batch]:
    without_gpu(device, "the CPU decodes and crops instead of nvJPEG and the fused kernel")
    threads = max(1, min(streams, workers))
    start_decoders(dataset, device, threads)
    with thread_pool(workers) as cpu:
        fetch = partial(decode_on_device, dataset, device, cpu)
        yield from in_background(fetch, dataset, jobs, device, threads)


def start_decoders(dataset: Dataset, device: torch.device, threads: int) -> None:
    if not dataset.has_jpegs:
        log.info("There seems to be no baseline JPEG for nvJPEG to decode: the CPU does the work.")
    elif device.type == "cuda":
        nvjpeg.warm_up(device, min(threads, nvjpeg.DECODERS), dataset.decoded_bytes)


def decode_on_device(dataset: Dataset, device: torch.device, cpu: Executor, job: Job) -> Decoded:
    """A job's samples at full size on `device`."""
    source, indices = dataset.sources[job.split], job.indices.tolist()
    files: dict[int, tuple[Tensor, Target]] = {}
    others = {}
    with taking_turns(), record_function("read"):
        for index in indices:
            with suppress(Exception):  # the CPU will meet the same fault, and report or skip it
                data, target = source.read(index)
                if isinstance(data, bytes) and is_ordinary_jpeg(data):
                    files[index] = torch.frombuffer(data, dtype=torch.uint8), target
            if index not in files:
                others[index] = cpu.submit(dataset.decode, job.split, index)

    with record_function("decode"):
        images = nvjpeg.decode_jpegs([data for data, _ in files.values()], device)
    samples = {}
    for (index, (_, target)), image in zip(files.items(), images, strict=True):
        if image is None:
            others[index] = cpu.submit(dataset.decode, job.split, index)
        else:
            samples[index] = Sample(image, target)
    from_cpu = {index: future.result() for index, future in others.items()}
    return Decoded.of(samples) + Decoded.of(from_cpu).to(device)
