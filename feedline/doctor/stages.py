"""Finds where one sample's time goes inside the script's loader."""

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
from PIL.ImageFile import ImageFile
from torch.utils.data import DataLoader, IterableDataset

WAITING, DECODING = "reading (waiting for storage)", "decoding"
MODEL, COLLATING, REST = "running a model", "collate_fn", "the rest"
TRANSFORM = "transform"  # followed by its name
MAX_SAMPLES = 500


def profile(loader: Any, seconds: float) -> tuple[dict[str, float], float]:
    """Load samples here for `seconds`. Return a sample's time by stage, and its megapixels."""
    if not isinstance(loader, DataLoader):  # the script's own code is in a Dataset inside it
        inner = getattr(loader.dataset, "dataset", None)
        return ({}, 0) if inner is None else profile(DataLoader(inner, None), seconds)
    with timing_stages(loader.dataset) as timer:
        collates = loader.batch_sampler is not None
        collate = timer.timed(COLLATING, loader.collate_fn) if collates else len
        try:
            next(samples := samples_of(loader.dataset))  # the first may import things
            timer.seconds.clear()
            load = timer.timed(REST, load_samples)
            taken, waited = load(samples, loader.batch_size or 1, collate, seconds)
        except Exception as error:  # it may depend on its worker_init_fn
            print(f"feedline doctor: loading a sample outside the workers failed: {error!r}")
            return {}, 0
    spent = {WAITING: waited, **timer.seconds}
    return {k: each / max(taken, 1) for k, each in spent.items()}, fmean(timer.pixels or [0]) / 1e6


class Timer:
    """Adds up CPU time by stage. A stage that runs inside another counts only for itself."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.pixels: list[int] = []

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, with its time counted for `stage`."""

        def call(*args: Any, **options: Any) -> Any:
            if stage == DECODING and args[0].tile:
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
    as_model, decode = timer.timed(MODEL, call), timer.timed(DECODING, ImageFile.load)

    def call_module(module: torch.nn.Module, *args: Any, **options: Any) -> Any:
        has_weights = next(module.parameters(), None) is not None
        return (as_model if has_weights else call)(module, *args, **options)

    with ExitStack() as stack:
        torch.set_num_threads(1)
        stack.callback(torch.set_num_threads, threads)
        stack.enter_context(patch.object(torch.nn.Module, "__call__", call_module))
        stack.enter_context(patch.object(ImageFile, "load", decode))
        for compose in find_composes(dataset):
            named = [timer.timed(f"{TRANSFORM} {name_of(t)}", t) for t in compose.transforms]
            stack.enter_context(patch.object(compose, "transforms", named))
        yield timer


def name_of(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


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
