"""The measurements of one row of the benchmark."""

import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import harmonic_mean
from typing import Any

from omegaconf import DictConfig

from feedline import machine, world
from feedline.benchmark import usage
from feedline.config.nodes import has_cache, loader_named, loader_names
from feedline.data.dataset import Dataset
from feedline.data.plan import Plan
from feedline.data.workers import PREFETCH
from feedline.errors import UserError
from feedline.speed import auto
from feedline.speed.timing import stopwatch
from feedline.training.inputs import workers_of
from feedline.training.learner import Learner, Step
from feedline.training.rehearsal import warm_up

RIVALS = {"imagefolder": "imagefolder", "timm": "timm_prefetcher", "dali": "dali"}


def entrants(cfg: DictConfig) -> dict[str, DictConfig]:
    """The loaders to race, by the name of their row."""
    has_dali = find_spec("nvidia") and find_spec("nvidia.dali")
    everything = [name for name in RIVALS if name != "dali" or has_dali] + loader_names()
    known = {
        name: {"_target_": f"feedline.benchmark.rivals.{function}", "workers": None}
        for name, function in RIVALS.items()
    }
    loaders = {}
    for entry in [cfg.loaders] if isinstance(cfg.loaders, str) else cfg.loaders or everything:
        loader = loader_named(entry, cfg, known)
        keys = [] if isinstance(entry, str) else [key for key in entry if key != "name"]
        if loader.workers is None:
            loader.workers = cfg.loader.workers
        loaders[" ".join([loader.name, *(f"{key!s}={entry[key]}" for key in keys)])] = loader
    return loaders


@dataclass
class Race:
    cfg: DictConfig
    dataset: Dataset
    plan: Plan
    learner: Learner
    train_step: Step

    def ceiling(self) -> list[float]:
        """Images a second in each repeat, on one batch that is already on the device."""
        with stopwatch(self.learner, self.train_step, self.dataset) as watch:
            watch.run(self.cfg.warmup_steps)
            return [watch.run(self.cfg.steps)[0] for _ in range(self.cfg.repeats)]

    def row(self, loader: DictConfig) -> dict[str, Any]:
        """The loader's figures, or its error."""
        try:
            began = time.perf_counter()
            chosen = auto.choose(loader, self.dataset, self.plan, self.learner, self.train_step)
            trial = {"chose": chosen.name, "trial_s": time.perf_counter() - began}
            return self.measure(chosen) | ({} if chosen is loader else trial)
        except UserError as error:
            return {"images_per_s": None, "of_ceiling": None, "error": str(error)}

    def measure(self, loader: DictConfig) -> dict[str, Any]:
        cfg, jobs = self.cfg, self.plan.train_jobs(0, sys.maxsize)
        machine.release_memory()  # of the row before
        warm_up(self.learner, self.train_step)  # the model takes its own back
        row: dict[str, Any] = {"workers": workers_of(loader)}
        queued = PREFETCH * row["workers"] + 2  # the most batches that a loader holds ready
        with (
            usage.watching_host_memory() as host_gb,
            stopwatch(self.learner, self.train_step, self.dataset, loader, jobs) as watch,
        ):
            row["first_batch_s"] = cfg.batch_size / watch.run(1, train=False)[0]
            if has_cache(loader):
                row["first_epoch_images_per_s"] = watch.run(self.plan.steps_per_epoch)[0]
            watch.run(queued, train=False)  # what piled up at the start would flatter a repeat
            watch.run(cfg.warmup_steps)

            began, cpu = time.perf_counter(), usage.cpu_seconds()
            speeds, waits = zip(*(watch.run(cfg.steps) for _ in range(cfg.repeats)))
            cores = (usage.cpu_seconds() - cpu) / (time.perf_counter() - began)
            row["gpu_gb"] = usage.gpu_gb(self.learner.device)
            if cfg.alone_steps:
                watch.run(queued, train=False)
                row["alone_images_per_s"] = watch.run(cfg.alone_steps, train=False)[0]
        return row | {
            "images_per_s": harmonic_mean(speeds),
            "repeats": speeds,
            "data_wait": sum(w / s for w, s in zip(waits, speeds)) / sum(1 / s for s in speeds),
            "cpu_cores": sum(world.gather(cores)),
            "host_gb": max(host_gb),
        }
