"""Feedline's own training step and loaders, set up for an experiment to time."""

import io
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from PIL import Image

from cookbook import lab
from feedline import machine
from feedline.benchmark.timing import Stopwatch, Workload
from feedline.commands import configure_process
from feedline.config.command_line import compose
from feedline.config.nodes import has_cache, loader_named
from feedline.config.resolve import resolve
from feedline.config.start import StartingPoint, find_starting_point
from feedline.data.batch import Batch
from feedline.data.samples import read
from feedline.data.workers import PREFETCH
from feedline.distributed.devices import select_device
from feedline.logs import log
from feedline.training.inputs import make_dataset, workers_of
from train import train_step, wrap

SECONDS = lab.size(0.6, 0)  # that a repeat lasts, at least


def photo_keys() -> list[str]:
    """The photos that the command line names; or else Imagenette, which is downloaded."""
    keys = lab.arguments.keys or [lab.size("data=imagenette", "data=demo")]
    return [f"image_size={lab.size(224, 32)}", *keys]


def some_photos(count: int) -> list[Image.Image]:
    """The first of the training set of `photo_keys`."""
    log.disabled = True
    photos = make_dataset(*configured(*photo_keys())).sources["train"]
    files = [read(photos, index)["image"] for index in range(count)]
    return [Image.open(io.BytesIO(file)).convert("RGB") for file in files]


def write_examples(
    root: Path, count: int, shape: tuple[int, ...], device: torch.device | str = "cpu"
) -> list[str]:
    """One .pt file per example, of random pixels and a float target. Returns train.py's keys."""
    for split, files in ("train", count), ("val", 1):
        (root / split).mkdir(parents=True)
        for number in range(files):
            example = torch.rand(shape, device=device), torch.rand(1, device=device)
            torch.save(example, root / split / f"{number:05}.pt")
    return ["data=tensors", f"data.root={root}"]


def configured(*keys: str) -> tuple[DictConfig, StartingPoint]:
    start = find_starting_point(cfg := compose(*keys), None)
    return resolve(cfg, start), start


class Rig(Workload):
    def __init__(self, *keys: str) -> None:
        """`keys` are those of train.py."""
        cfg, start = configured("compile=false", *keys)  # whatever the length of the data
        configure_process(cfg)
        device = select_device(cfg.device)
        log.disabled = True  # its notes would fall between a table's rows
        super().__init__(cfg, start, device, wrap, train_step)
        self.warm_up()

    @contextmanager
    def loader(self, name: str, **keys: Any) -> Iterator[Stopwatch]:
        """One of Feedline's loaders, running, with any cache filled and its queue emptied."""
        loader = loader_named(OmegaConf.create({"name": name, **keys}), self.cfg)
        loader.workers = lab.size(workers_of(loader), 1)
        jobs = self.plan.train_jobs(0, sys.maxsize)
        with self.loading(loader, jobs) as batches, self.stopwatch(batches) as watch:
            filling = self.plan.steps_per_epoch if has_cache(loader) else 0
            watch.run(filling + PREFETCH * loader.workers + 2, train=False)
            yield watch
        machine.release_memory()

    def fed_by(self, batches: Iterable[Batch]) -> AbstractContextManager[Stopwatch]:
        """Any other endless supply of batches."""
        return self.stopwatch(iter(batches))

    def no_loader(self) -> AbstractContextManager[Stopwatch]:
        """One batch, which is on the device already."""
        return self.stopwatch()

    def ceiling(self) -> lab.Speed:
        """The speed with no loading at all."""
        with self.no_loader() as watch:
            return speed(watch, 8)


def speed(watch: Stopwatch, queue: int = 32, train: bool = True) -> lab.Speed:
    """Images a second, after a warm-up. Each repeat is a multiple of `queue` batches."""
    queue = lab.size(queue, 2)
    seconds = queue * watch.workload.cfg.batch_size / watch.run(queue, train)[0]
    steps = queue * max(1, math.ceil(SECONDS / seconds))
    return lab.Speed([watch.run(steps, train)[0] for _ in range(lab.REPEATS)])


def timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    """`function`, adding the milliseconds of each call to `times`."""

    def call(*args: Any) -> Any:
        began = time.perf_counter()
        result = function(*args)
        times.append(1000 * (time.perf_counter() - began))
        return result

    return call


def host_ms(watch: Stopwatch) -> float:
    """The time that the host takes to queue a step."""
    step = watch.step
    times: list[float] = []

    def from_an_empty_queue(*args: Any) -> Any:  # a full one would make the host wait
        torch.cuda.current_stream().synchronize()
        return timed(step, times)(*args)

    watch.step = from_an_empty_queue
    watch.run(lab.size(40, 2))
    watch.step = step
    return median(times)
