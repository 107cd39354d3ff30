"""The measurements of one row of the benchmark."""

import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import harmonic_mean
from typing import Any

from omegaconf import DictConfig
from pydantic import NonNegativeInt

from feedline import keys, machine, world
from feedline.benchmark import usage
from feedline.benchmark.handicaps import handicaps
from feedline.benchmark.timing import Workload
from feedline.config.nodes import has_cache, loader_named, loader_names, plain
from feedline.data.workers import PREFETCH
from feedline.errors import UserError
from feedline.training.inputs import chosen_loader, workers_of


class BenchKeys(keys.Keys):
    loaders: str | list[str | dict[str, Any]] | None
    steps: keys.Count
    repeats: keys.Count
    warmup_steps: keys.Count
    alone_steps: NonNegativeInt
    longest_s: keys.Positive
    engines: bool
    latency_ms: keys.Amount


COLOUR = {
    key: f"${{augment.{key}}}" for key in ("jitter", "jitter_chance", "gray", "blur", "solarize")
}
RIVALS: dict[str, dict[str, Any]] = {
    "imagefolder": {"_target_": "feedline.benchmark.rivals.imagefolder", "colour": COLOUR},
    "timm": {"_target_": "feedline.benchmark.rivals.timm_prefetcher"},
    "dali": {"_target_": "feedline.benchmark.dali.load", "colour": COLOUR, "engines": "${engines}"},
}


def entrants(cfg: DictConfig) -> dict[str, DictConfig]:
    """Return the keys of the loaders to race, by the name of their row."""
    keys.check(BenchKeys, plain(cfg))
    has_dali = find_spec("nvidia") and find_spec("nvidia.dali")
    everything = [name for name in RIVALS if name != "dali" or has_dali] + loader_names()
    known = {name: node | {"workers": None} for name, node in RIVALS.items()}
    loaders = {}
    for entry in [cfg.loaders] if isinstance(cfg.loaders, str) else cfg.loaders or everything:
        loader = loader_named(entry, cfg, known)
        changed = [] if isinstance(entry, str) else [key for key in entry if key != "name"]
        if loader.workers is None:
            loader.workers = cfg.loader.workers
        loaders[" ".join([loader.name, *(f"{key!s}={entry[key]}" for key in changed)])] = loader
    return loaders


@dataclass
class Race:
    cfg: DictConfig
    workload: Workload

    def ceiling(self) -> list[float]:
        """Time the step on one batch that is on the device: images a second, for each repeat."""
        with self.workload.stopwatch() as watch:
            watch.run(self.cfg.warmup_steps)
            return [watch.run(self.cfg.steps)[0] for _ in range(self.cfg.repeats)]

    def row(self, loader: DictConfig) -> dict[str, Any]:
        """Return a loader's figures, or its error."""
        try:
            chosen = chosen_loader(self.cfg, loader, self.workload.dataset, self.workload.device)
            return self.measure(chosen) | ({} if chosen is loader else {"chose": chosen.name})
        except UserError as error:
            return {"images_per_s": None, "of_ceiling": None, "error": str(error)}

    def measure(self, loader: DictConfig) -> dict[str, Any]:
        """Time a loader's first batch, its first epoch, its steady speed and its speed alone."""
        cfg, workload = self.cfg, self.workload
        machine.release_memory()  # of the row before
        workload.warm_up()  # the model takes its own back
        row: dict[str, Any] = {"workers": workers_of(loader)}
        queued = PREFETCH * row["workers"] + 2  # the most batches that a loader holds ready
        with (
            handicaps(cfg),
            usage.watching_host_memory() as host_gb,
            workload.loading(loader, workload.plan.train_jobs(0, sys.maxsize)) as batches,
            workload.stopwatch(batches, cfg.longest_s) as watch,
        ):
            row["first_batch_s"] = cfg.batch_size / watch.run(1, train=False)[0]
            if has_cache(loader):
                row["first_epoch_images_per_s"] = watch.run(
                    workload.plan.steps_per_epoch, whole=True
                )[0]
            watch.run(queued, train=False)  # what piled up at the start would flatter a repeat
            watch.run(cfg.warmup_steps)

            began, cpu = time.perf_counter(), usage.cpu_seconds()
            speeds, waits = zip(*(watch.run(cfg.steps) for _ in range(cfg.repeats)))
            cores = (usage.cpu_seconds() - cpu) / (time.perf_counter() - began)
            row["gpu_gb"] = usage.gpu_gb(workload.device)
            if cfg.alone_steps:
                watch.run(queued, train=False)
                alone = [watch.run(cfg.alone_steps, train=False)[0] for _ in range(cfg.repeats)]
                row.update(alone_images_per_s=harmonic_mean(alone), alone_repeats=alone)
        return row | {
            "images_per_s": harmonic_mean(speeds),
            "repeats": speeds,
            "data_wait": sum(w / s for w, s in zip(waits, speeds)) / sum(1 / s for s in speeds),
            "cpu_cores": sum(world.gather(cores)),
            "host_gb": max(host_gb),
        }
