"""What a DataLoader needs in order to follow the plan, with worker processes that behave."""

import gc
import os
import resource
import shutil
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch.utils.data
from PIL import Image

from feedline import world
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.errors import UserError
from feedline.processes import WORKERS, exit_with_parent

SHARED_MEMORY = "/dev/shm"
PREFETCH = 2  # batches in flight per worker
MOST_WORKERS = 16  # by default. More would rarely help, and each holds batches in memory


@dataclass
class ByJob(torch.utils.data.Dataset[Any]):
    """A map-style data set whose keys are jobs."""

    load: Callable[[Job], Any]

    def __getitem__(self, job: Job) -> Any:
        return self.load(job)


def worker_options(dataset: Dataset, jobs: Iterator[Job], workers: int) -> dict[str, Any]:
    """Return DataLoader arguments under which each worker turns a job into a whole float batch."""
    return job_options(dataset.make_on_cpu, jobs, workers, dataset.output_bytes)


def job_options(
    load: Callable[[Job], Any], jobs: Iterator[Job], workers: int, sample_bytes: int
) -> dict[str, Any]:
    """Return DataLoader arguments under which it yields `load(job)` for each job, in order."""
    sampler: Iterable[Job] = jobs
    if workers and (first := next(jobs, None)):
        check_limits(workers, batch_bytes=len(first.indices) * sample_bytes)
        sampler = chain([first], jobs)
    return {
        "dataset": ByJob(load),
        "sampler": sampler,
        "batch_size": None,  # a job is already a batch
        "num_workers": workers,
        "prefetch_factor": PREFETCH if workers else None,
        "worker_init_fn": start_worker,
        "multiprocessing_context": WORKERS if workers else None,
        "generator": torch.Generator(),  # or it would draw a seed from the global one
    }


def start_worker(_worker_id: int = 0) -> None:
    """Set up a new worker process: its signals, its warnings and its random generators."""
    # Ctrl-C and schedulers signal every process. The rank needs its workers until it has saved.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent()
    quiet_warnings()
    torch.default_generator.seed()  # or a source that draws at random would repeat itself in each
    np.random.seed()
    gc.freeze()  # collecting a CUDA tensor inherited through fork would crash the worker


def quiet_warnings() -> None:
    """Silence needless warnings in Feedline's own processes, but not for a caller of Loader."""
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we refuse those
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of faulty EXIF, at each read


def check_limits(workers: int, batch_bytes: int) -> None:
    """Refuse workers whose batches would need more shared memory or open files than there are."""
    if os.path.isdir(SHARED_MEMORY):
        needed = (workers * PREFETCH + 2) * batch_bytes * world.local_size()
        # Other ranks may already be filling it, so the total is the only steady figure.
        if needed > (size := shutil.disk_usage(SHARED_MEMORY).total):
            raise UserError(
                f"{workers} workers need {needed >> 20} MB in {SHARED_MEMORY}, which has "
                f"{size >> 20} MB. Raise it (docker run --shm-size), lower loader.workers, or "
                "use loader=gpu_decode, which needs none."
            )
    needed = 100 + 8 * workers  # pipes, and a descriptor for each tensor in flight
    if needed > (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
        raise UserError(
            f"{workers} workers need about {needed} open files, and the limit is {limit}. "
            f"Run `ulimit -n {needed}`, or lower loader.workers."
        )
