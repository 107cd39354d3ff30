"""What a DataLoader needs in order to follow the plan, with worker processes that behave."""

import atexit
import gc
import math
import multiprocessing
import os
import resource
import shutil
import signal
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from multiprocessing.process import BaseProcess
from typing import Any

import torch.utils.data

from feedline import world
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.errors import UserError
from feedline.processes import exit_with_parent

SHARED_MEMORY = "/dev/shm"
PREFETCH = 2  # batches in flight per worker

warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores is fine


@dataclass
class ByJob(torch.utils.data.Dataset[Any]):
    """A map-style data set whose keys are jobs."""

    load: Callable[[Job], Any]

    def __getitem__(self, job: Job) -> Any:
        return self.load(job)


def worker_options(dataset: Dataset, jobs: Iterator[Job], workers: int) -> dict[str, Any]:
    """DataLoader arguments under which each worker turns a job into a whole float batch."""
    sample_bytes = 4 * max(map(math.prod, dataset.shapes.values()))
    return job_options(dataset.make_on_cpu, jobs, workers, sample_bytes)


def job_options(
    load: Callable[[Job], Any], jobs: Iterator[Job], workers: int, sample_bytes: int
) -> dict[str, Any]:
    """DataLoader arguments under which it yields `load(job)` for each job, in order."""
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
    }


def block_to_send(length: int, dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor. In a worker it is in shared memory, and so is sent without a copy."""
    if torch.utils.data.get_worker_info() is None:
        return torch.empty(length, dtype=dtype)
    # As default_collate does. The public share_memory_() would copy it first.
    storage = torch.UntypedStorage._new_shared(length * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage)


def start_worker(_worker_id: int) -> None:
    # Ctrl-C and schedulers signal every process. The rank needs its workers until it has saved.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent()
    gc.freeze()  # collecting a CUDA tensor inherited through fork would crash the worker


def end_workers(spare: Container[BaseProcess] = ()) -> None:
    """Kill any workers left. A DataLoader's last resort is SIGTERM, which ours ignore."""
    for child in multiprocessing.active_children():
        if child.daemon and child not in spare:
            child.kill()
            child.join()


@atexit.register
def end_workers_at_exit() -> None:
    """multiprocessing is about to send them SIGTERM too, and would then wait for ever."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a live DataLoader reports the deaths
    end_workers()


def check_limits(workers: int, batch_bytes: int) -> None:
    """Batches reach the rank through shared memory. Say now if it would run out later."""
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
