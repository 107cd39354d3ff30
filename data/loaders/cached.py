"""`gpu_decode`, keeping what it decodes: in host memory (`cached`) or the GPU's (`resident`).

The first epoch fills the cache. Whole images are kept, not crops, so later epochs still crop anew
and get the batches that any other loader would give. If not all fit, it keeps those that cost most
to decode, and the rest are decoded each time.
"""

from collections.abc import Iterator

import torch
from torch.profiler import record_function

from feedline.data.background import in_background, thread_count, thread_pool
from feedline.data.batch import Batch
from feedline.data.cache import GB, Cache, budget, bytes_needed, upload
from feedline.data.dataset import Dataset
from feedline.data.images.decoded import Decoded
from feedline.data.images.resize import shrink_all
from feedline.data.loaders import gpu_decode
from feedline.data.loaders.gpu_decode import STREAMS, decoding
from feedline.data.plan import Job
from feedline.errors import UserError
from feedline.logs import log, without_gpu


def load(
    dataset: Dataset,
    jobs: Iterator[Job],
    device: torch.device,
    workers: int,
    streams: int = STREAMS,
    on_gpu: bool = False,
    budget_gb: float | None = None,
    max_side: int | None = None,
) -> Iterator[Batch]:
    if dataset.transform is not None:
        log.info("augment.transform changes each image anew in every epoch, so none is cached.")
        yield from gpu_decode.load(dataset, jobs, device, workers, streams)
        return
    without_gpu(device, "the CPU decodes and crops, and the cache is in host memory")
    if dataset.survey.is_random:
        raise UserError(
            "This source gives another image each time that a sample is read, and a cache would "
            "keep only the first. Use loader=gpu_decode, or take the randomness out of the source."
        )
    home = device if on_gpu else torch.device("cpu")
    needed = bytes_needed(dataset, max_side)
    size = budget(home, budget_gb, needed)
    log.info(
        f"The cache may take {size / GB:.2f} GB of {'host' if home.type == 'cpu' else 'GPU'} "
        f"memory; decoded, the data is about {needed / GB:.2f} GB."
    )
    if max_side:
        log.info(
            "With loader.max_side, batches differ from other loaders'. data.max_side is for all."
        )
    cache, threads = Cache(dataset, home, size), thread_count(streams, workers)

    def fetch(job: Job) -> Decoded:
        with record_function("cache lookup"):
            found, missing = cache.find(job)
        # Also those that will not fit are shrunk, so that the budget never changes a batch.
        decoded = shrink_all(decode(missing), max_side)
        with record_function("cache write"):
            cache.keep(job.split, decoded)
        return upload(dataset.needed(job, found), device, cores) + decoded

    with decoding(dataset, device, workers, threads) as decode, thread_pool(workers) as cores:
        yield from in_background(fetch, dataset, jobs, device, threads)
