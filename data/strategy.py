"""Which loader feedline.Loader uses, and how much of the machine it takes."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pkgutil import iter_modules

import torch

from feedline import machine
from feedline.data import cache, loaders
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.sources.index import Files
from feedline.data.workers import MOST_WORKERS

Load = Callable[..., Iterator[Batch]]
NAMES = "auto", "resident", *(module.name for module in iter_modules(loaders.__path__))
CACHE_SHARE = 0.25  # of a rank's part of the free host memory, for each loader
QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"


def choose(
    strategy: str | Load | None,
    dataset: Dataset,
    device: torch.device,
    world_size: int,
    workers: int | None,
    budget_gb: float | None,
) -> Load:
    """A loader's `load`, which then needs only the data set, the jobs and the device."""
    gpus = torch.cuda.device_count() if device.type == "cuda" else world_size
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", min(world_size, gpus)))
    if workers is None:
        workers = min(max(1, machine.cores() // neighbours), MOST_WORKERS)
    if budget_gb is None and strategy != "resident":
        budget_gb = CACHE_SHARE * machine.free_memory() / neighbours / cache.GB
    load = strategy if callable(strategy) else named(strategy, dataset, device, budget_gb)
    return partial(load, workers=workers)


def named(name: str | None, dataset: Dataset, device: torch.device, room_gb: float | None) -> Load:
    """By default: a cache if all the data fits, or else the fastest decoder."""
    if name in (None, "auto"):
        # Only plain files: any other source may give a new image each time that it is read.
        fits = cache.bytes_needed(dataset, None) <= (room_gb or 0) * cache.GB
        uncached = "gpu_decode" if device.type == "cuda" else "pinned"
        name = "cached" if isinstance(dataset.survey.source, Files) and fits else uncached
    nvjpeg = name in ("gpu_decode", "cached", "resident") and device.type == "cuda"
    if nvjpeg and dataset.survey.has_jpegs and QUEUES not in os.environ:
        warnings.warn(
            f"Start this program with {QUEUES}=32 in its environment. CUDA reads it once, as it "
            "starts. Without it, JPEG decoding waits behind your training step.",
            stacklevel=6,
        )
    if name in ("cached", "resident"):
        load = import_module(f"{loaders.__name__}.cached").load
        return partial(load, on_gpu=name == "resident", budget_gb=room_gb)
    return import_module(f"{loaders.__name__}.{name}").load
