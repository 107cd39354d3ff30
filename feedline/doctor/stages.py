"""What the script's loader is like, and where one sample's time goes inside it."""

import math
import os
import random
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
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

from feedline import machine
from feedline.doctor.advice import COLLATING, DECODING, HEALTHY, MODEL, REST, TRANSFORM, WAITING
from feedline.doctor.report import step_seconds

MOST_WORKERS, MOST_SAMPLES = 32, 500


def length_of(loader: DataLoader) -> int | None:
    with suppress(TypeError):
        return len(loader)
    return None


def describe(loader: DataLoader, batch: Any) -> dict[str, Any]:
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
    ranks = int(
        os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size() if dist.is_initialized() else 1)
    )
    root = (
        getattr(loader.dataset, "root", None) if hasattr(loader.dataset, "class_to_idx") else None
    )
    return {
        "workers": loader.num_workers,
        "persistent": loader.persistent_workers,
        "batch_size": loader.batch_size or (len(tensors[0]) if tensors else 1),
        "cuda_batches": any(tensor.is_cuda for tensor in tensors),
        "on_gpu": torch.cuda.is_initialized(),
        "cores": max(1, machine.cores() // ranks),
        "image_folder": str(root) if root and hasattr(loader.dataset, "samples") else None,
    }


class Timer:
    """CPU time by stage. A stage that runs inside another counts only for itself."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.pixels: list[int] = []

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            if stage == DECODING and args[0].tile:
                self.pixels.append(math.prod(args[0].size))
            began = time.thread_time() - self.seconds.total()
            try:
                return function(*args, **options)
            finally:
                self.seconds[stage] += time.thread_time() - self.seconds.total() - began  # type: ignore[assignment]

        return call


def profile(loader: DataLoader, seconds: float) -> dict[str, Any]:
    """Loads some samples in this process, on one thread, as a worker would."""
    timer, threads, call = Timer(), torch.get_num_threads(), torch.nn.Module.__call__
    as_model = timer.timed(MODEL, call)
    batch: list[Any] = []
    collate = timer.timed(COLLATING, loader.collate_fn) if loader.batch_sampler is not None else len

    def call_module(module: torch.nn.Module, *args: Any, **options: Any) -> Any:
        has_weights = next(module.parameters(), None) is not None
        return (as_model if has_weights else call)(module, *args, **options)

    with ExitStack() as stack:
        torch.set_num_threads(1)
        stack.callback(torch.set_num_threads, threads)
        stack.enter_context(patch.object(torch.nn.Module, "__call__", call_module))
        stack.enter_context(
            patch.object(
                ImageFile.ImageFile, "load", timer.timed(DECODING, ImageFile.ImageFile.load)
            )
        )
        for compose in composes(loader.dataset):
            named = [
                timer.timed(f"{TRANSFORM} {getattr(t, '__name__', type(t).__name__)}", t)
                for t in compose.transforms
            ]
            stack.enter_context(patch.object(compose, "transforms", named))
        try:
            samples, taken = samples_of(loader.dataset), 0
            next(samples)  # the first may import things, or open files for good
            timer.seconds.clear()
            began, cpu, waited = time.perf_counter(), time.thread_time(), 0.0
            before = off_the_core()
            for sample in samples:
                batch.append(sample)
                last = taken + 1 >= MOST_SAMPLES or time.perf_counter() > began + seconds
                if last or len(batch) == (loader.batch_size or 1):
                    collate(batch)
                    batch.clear()
                now, taken = off_the_core(), taken + 1
                # Time off the core is no fault of the storage unless the thread chose to sleep.
                waited += (now[0] - before[0]) * (now[1] > before[1])
                before = now
                if last:
                    break
        except Exception as error:  # it may depend on its worker_init_fn
            return {"error": f"{type(error).__name__}: {error}"}
        cpu = time.thread_time() - cpu
    spent = {WAITING: waited, **timer.seconds, REST: cpu - timer.seconds.total()}
    return {
        "seconds": {stage: max(each, 0) / max(taken, 1) for stage, each in spent.items()},
        "megapixels": fmean(timer.pixels or [0]) / 1e6,
    }


def off_the_core() -> tuple[float, int]:
    """A clock that runs while this thread does not; and how often it has gone to sleep."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return time.perf_counter() - time.thread_time(), usage.ru_nvcsw


def samples_of(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    choose = random.Random(0).randrange
    return (dataset[choose(len(dataset))] for _ in count())


def composes(holder: Any, depth: int = 3) -> list[Any]:
    """torchvision's and its like, in the data set or in those that it wraps."""
    if isinstance(getattr(holder, "transforms", None), list):
        return [holder]
    inner = holder if isinstance(holder, list) else getattr(holder, "__dict__", {}).values()
    found = (each for part in islice(inner, 50 * bool(depth)) for each in composes(part, depth - 1))
    return list({id(each): each for each in found}.values())


def workers_to_try(notes: dict[str, Any]) -> int | None:
    """The number that the profile suggests, if the loader is slow and has another."""
    spent, workers = notes["stages"].get("seconds"), notes["workers"]
    actual, ceiling = (step_seconds(notes, phase) for phase in ("as_is", "replay"))
    if (
        not spent
        or notes["cuda_batches"]
        or not actual
        or not ceiling
        or ceiling > HEALTHY * actual
    ):
        return None
    sample = sum(spent.values())
    if (batch := sample * notes["batch_size"]) < (actual - ceiling) / 4:
        wanted = 0  # sending a batch costs more than making it
    else:  # a worker that waits for storage leaves its core to others
        useful = notes["cores"] * sample / max(sample - spent[WAITING], 1e-9)
        wanted = min(math.ceil(1.5 * batch / ceiling), round(useful), MOST_WORKERS)
        wanted = workers if wanted < workers <= 1.5 * useful else wanted
    return None if wanted == workers else wanted
