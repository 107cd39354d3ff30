"""`gpu_decode`, keeping what it decodes: in host memory (`cached`) or the GPU's (`resident`).

The first epoch fills the cache. Whole images are kept, not crops, so later epochs still crop anew
and get the batches that any other loader would give. If not all fit, it keeps those that cost most
to decode, and the rest are decoded each time.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np
import torch
from torch.profiler import record_function

from feedline import keys, stall
from feedline.data import bulk, uncropped
from feedline.data.background import thread_pool
from feedline.data.batch import Batch
from feedline.data.cache import GB, Cache, HostMemory, budget, upload
from feedline.data.dataset import Dataset
from feedline.data.decoding import (
    FIRST_STEPS,
    STREAMS,
    Decoding,
    Streams,
    after_validation,
    growth_after,
    room_on,
    within_gpu_memory,
)
from feedline.data.images.decoded import Decoded
from feedline.data.plan import Job
from feedline.errors import UserError
from feedline.logs import log, without_gpu

from . import gpu_decode

FILL_AT_ONCE = 256  # images


@keys.checked
def load(
    dataset: Dataset,
    jobs: Iterator[Job],
    device: torch.device,
    workers: int,
    streams: Streams = STREAMS,
    on_gpu: bool | Literal["auto"] = False,
    budget_gb: keys.Amount | None = None,
    fill_first: bool = False,
    host_memory: HostMemory | None = None,  # from train.py, where a machine's ranks share it
) -> Iterator[Batch]:
    if dataset.transform is not None:
        log.info("augment.transform changes each image anew in every epoch, so none is cached.")
        yield from gpu_decode.load(dataset, jobs, device, workers, streams)
        return
    if on_gpu is True:
        without_gpu(device, "the CPU decodes and crops, and the cache is in host memory")
    if dataset.info.is_random:
        raise UserError(
            "This source gives another image each time that a sample is read, and a cache would "
            "keep only the first. Use loader=gpu_decode, or take the randomness out of the source."
        )
    host = host_memory or HostMemory()

    def fetch(decode: uncropped.Fetch, job: Job) -> Decoded:
        with record_function("cache lookup"):
            found, missing = cache.find(job)
        decoded = decode(missing)
        with record_function("cache write"):
            cache.keep(job.split, decoded, cores)
        return upload(uncropped.needed(dataset, job, found), device, cores) + decoded

    with Decoding(dataset, device, workers, streams) as decoding, thread_pool(workers) as cores:
        batches = partial(bulk.batches, decoding)
        on_gpu, room = device.type == "cuda" and on_gpu, room_on(device)
        if on_gpu and budget_gb is None:  # the cache may take only what the model leaves
            jobs = yield from after_validation(batches, dataset, jobs, room)
            first = list(islice(jobs, FIRST_STEPS))
            yield from within_gpu_memory(batches, dataset, iter(first), device, workers)
            room = room_on(device, growth_after(dataset, first))
        if on_gpu == "auto":
            on_gpu = dataset.total_bytes <= room / 2
        home = device if on_gpu else torch.device("cpu")
        size = budget(home, budget_gb, dataset.total_bytes, host, room)
        samples = sum(map(len, dataset.sources.values()))
        if samples * (dataset.info.record.nbytes + dataset.info.list_bytes) > max(size, GB):
            raise UserError("The cache has no room for the samples' fields. Use loader=gpu_decode.")
        say = log.debug if dataset.total_bytes < min(size, GB) else log.info  # if it is small
        say(
            f"The cache may take {size / GB:.2f} GB of {'host' if home.type == 'cpu' else 'GPU'} "
            f"memory; decoded, the data is about {dataset.total_bytes / GB:.2f} GB."
        )
        room -= size * bool(on_gpu)
        cache = Cache(dataset, home, size, host)
        make = partial(batches, fetch=fetch)
        if fill_first and "train" in dataset.sources:
            everything = Job("train", 0, np.arange(len(dataset.sources["train"])))
            for _ in make(iter(everything.parts(FILL_AT_ONCE)), room):
                stall.note_progress()
        if on_gpu:
            yield from make(jobs, room)
        else:
            yield from within_gpu_memory(make, dataset, jobs, device, workers)
