"""Describes the script's loader, and finds where one sample's time goes inside it."""

import math
import random
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from PIL import ImageFile
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from feedline.data import neighbours
from feedline.doctor import report

MAX_WORKERS, MAX_SAMPLES = 32, 500


def batches_in_advance(loader: Any) -> int:
    """Return roughly how many batches the loader makes before they are asked for."""
    if isinstance(loader, DataLoader):
        return loader.num_workers * (loader.prefetch_factor or 0)
    return 24


def describe(loader: Any, batch: Any) -> dict[str, Any]:
    """Return the facts about a loader and its machine that the advice depends on."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    on_gpu = torch.cuda.is_initialized()
    ranks = neighbours.count(world_size, torch.device("cuda" if on_gpu else "cpu"))
    batch_size = loader.batch_size or (len(tensors[0]) if tensors else 1)
    is_torchs = isinstance(loader, DataLoader)
    return {
        "workers": loader.num_workers if is_torchs else 1,
        "persistent": not is_torchs or loader.persistent_workers,
        "is_stream": isinstance(loader.dataset, IterableDataset),
        "batch_size": batch_size,
        "cuda_batches": is_torchs and any(tensor.is_cuda for tensor in tensors),
        "on_gpu": on_gpu,
        "cores": neighbours.cores(world_size, ranks),
        "is_torchs": is_torchs,
    }


class Timer:
    """Adds up CPU time by stage. A stage that runs inside another counts only for itself."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.pixels: list[int] = []

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, with its time counted for `stage`."""

        def call(*args: Any, **options: Any) -> Any:
            if stage == report.DECODING and args[0].tile:
                self.pixels.append(math.prod(args[0].size))
            began = time.thread_time() - self.seconds.total()
            try:
                return function(*args, **options)
            finally:
                self.seconds[stage] += time.thread_time() - self.seconds.total() - began  # type: ignore[assignment]

        return call


@contextmanager
def timing_stages(dataset: Any) -> Iterator[Timer]:
    """Time decoding, each transform and each model inside the block, with torch on one thread."""
    timer, threads, call = Timer(), torch.get_num_threads(), torch.nn.Module.__call__
    as_model, decode = (
        timer.timed(report.MODEL, call),
        timer.timed(report.DECODING, ImageFile.ImageFile.load),
    )

    def call_module(module: torch.nn.Module, *args: Any, **options: Any) -> Any:
        has_weights = next(module.parameters(), None) is not None
        return (as_model if has_weights else call)(module, *args, **options)

    with ExitStack() as stack:
        torch.set_num_threads(1)
        stack.callback(torch.set_num_threads, threads)
        stack.enter_context(patch.object(torch.nn.Module, "__call__", call_module))
        stack.enter_context(patch.object(ImageFile.ImageFile, "load", decode))
        for compose in find_composes(dataset):
            named = [timer.timed(f"{report.TRANSFORM} {name_of(t)}", t) for t in compose.transforms]
            stack.enter_context(patch.object(compose, "transforms", named))
        yield timer


def name_of(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def profile(loader: Any, seconds: float) -> dict[str, Any]:
    """Load samples in this process for `seconds`, and return a sample's time in each stage."""
    if not isinstance(loader, DataLoader):  # the script's own code is in a Dataset inside it
        inner = getattr(loader.dataset, "dataset", None)
        return {} if inner is None else profile(DataLoader(inner, None), seconds)
    with timing_stages(loader.dataset) as timer:
        collates = loader.batch_sampler is not None
        collate = timer.timed(report.COLLATING, loader.collate_fn) if collates else len
        try:
            next(samples := samples_of(loader.dataset))  # the first may import things
            timer.seconds.clear()
            began = time.thread_time()
            taken, waited = load_samples(samples, loader.batch_size or 1, collate, seconds)
        except Exception as error:  # it may depend on its worker_init_fn
            return {"error": f"{type(error).__name__}: {error}"}
        cpu = time.thread_time() - began
    spent = {report.WAITING: waited, **timer.seconds, report.REST: cpu - timer.seconds.total()}
    return {
        "seconds": {stage: max(each, 0) / max(taken, 1) for stage, each in spent.items()},
        "megapixels": fmean(timer.pixels or [0]) / 1e6,
    }


def load_samples(
    samples: Iterator[Any], batch_size: int, collate: Callable[..., Any], seconds: float
) -> tuple[int, float]:
    """Load and collate for `seconds`. Return the count, and the seconds of waiting for storage."""
    batch, taken, waited = [], 0, 0.0
    deadline, before = time.perf_counter() + seconds, idle_clock()
    for taken, sample in enumerate(samples, 1):
        batch.append(sample)
        last = taken >= MAX_SAMPLES or time.perf_counter() > deadline
        if last or len(batch) == batch_size:
            collate(batch)
            batch.clear()
        now = idle_clock()
        # A thread that was only preempted was not waiting for storage, so it must have slept.
        waited += (now[0] - before[0]) * (now[1] > before[1])
        before = now
        if last:
            break
    return taken, waited


def idle_clock() -> tuple[float, int]:
    """Read a clock that runs while this thread does not, and how often the thread has slept."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return time.perf_counter() - time.thread_time(), usage.ru_nvcsw


def samples_of(dataset: Any) -> Iterator[Any]:
    """Return a stream's samples in order, or any other data set's at random."""
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    choose = random.Random(0).randrange
    return (dataset[choose(len(dataset))] for _ in count())


def find_composes(holder: Any, depth: int = 3) -> list[Any]:
    """Return the objects with a list of `transforms`, in the data set or those that it wraps."""
    if isinstance(getattr(holder, "transforms", None), list):
        return [holder]
    inner = holder if isinstance(holder, list) else getattr(holder, "__dict__", {}).values()
    found = (
        each for part in islice(inner, 50 * bool(depth)) for each in find_composes(part, depth - 1)
    )
    return list({id(each): each for each in found}.values())


def workers_to_try(notes: dict[str, Any]) -> int | None:
    """Return the number of workers that the profile suggests, if it may help a slow loader."""
    spent, workers = notes["stages"].get("seconds"), notes["workers"]
    actual, ceiling = (report.step_seconds(notes, phase) or 0 for phase in ("baseline", "replay"))
    if not (spent and report.is_slow(notes) and notes["is_torchs"]) or notes["cuda_batches"]:
        return None
    sample = sum(spent.values())
    if (batch := sample * notes["batch_size"]) < (actual - ceiling) / 4:
        wanted = 0  # sending a batch costs more than making it
    else:  # a worker that waits for storage leaves its core to others
        useful = notes["cores"] * sample / max(sample - spent[report.WAITING], 1e-9)
        wanted = min(math.ceil(1.5 * batch / ceiling), round(useful), MAX_WORKERS)
        wanted = workers if wanted < workers <= 1.5 * useful else wanted
    return None if wanted == workers else wanted
