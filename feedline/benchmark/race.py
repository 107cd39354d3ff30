"""Chooses the loaders to race, and measures the speed and the cores of each."""

import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from statistics import harmonic_mean
from typing import Any

import psutil
from omegaconf import DictConfig
from pydantic import NonNegativeInt

from feedline import keys, machine, world
from feedline.benchmark.handicaps import handicaps
from feedline.benchmark.timing import Workload
from feedline.config.nodes import has_cache, loader_named, loader_names, plain
from feedline.data.workers import PREFETCH
from feedline.errors import UserError
from feedline.training.inputs import loader_keys, workers_of

COLOUR = {
    key: f"${{augment.{key}}}" for key in ("jitter", "jitter_chance", "gray", "blur", "solarize")
}
RIVALS: dict[str, dict[str, Any]] = {
    "imagefolder": {"_target_": "feedline.benchmark.rivals.imagefolder", "colour": COLOUR},
    "timm": {"_target_": "feedline.benchmark.rivals.timm_prefetcher"},
    "dali": {"_target_": "feedline.benchmark.dali.load", "colour": COLOUR, "engines": "${engines}"},
}


class BenchKeys(keys.Keys):
    loaders: str | list[str | dict[str, Any]] | None
    steps: keys.Count
    repeats: keys.Count
    warmup_steps: keys.Count
    alone_steps: NonNegativeInt
    longest_s: keys.Positive
    engines: bool
    latency_ms: keys.Amount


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


def time_ceiling(workload: Workload) -> list[float]:
    """Time the step without loading, on all ranks together. Return each repeat's images/s."""
    cfg = workload.cfg
    with workload.stopwatch() as watch:
        watch.run(cfg.warmup_steps)
        return [watch.run(cfg.steps)[0] for _ in range(cfg.repeats)]


def row_for(workload: Workload, loader: DictConfig) -> dict[str, Any]:
    """Measure a loader on all ranks together, and return its figures or its error."""
    try:
        chosen = loader_keys(
            workload.cfg, loader, workload.dataset, workload.device, workload.network
        )
        return measure(workload, chosen) | ({} if chosen is loader else {"chose": chosen.name})
    except UserError as error:
        return {"images_per_s": None, "of_ceiling": None, "error": str(error)}


def measure(workload: Workload, loader: DictConfig) -> dict[str, Any]:
    """Time a loader's first batch, first epoch, steady speed and speed alone, on all ranks."""
    cfg, plan = workload.cfg, workload.plan
    machine.release_memory()  # of the row before
    workload.warm_up()  # the model takes its own back
    row: dict[str, Any] = {"workers": workers_of(loader)}
    queued = PREFETCH * row["workers"] + 2  # the most batches that a loader holds ready
    with (
        handicaps(cfg),
        workload.loading(loader, plan.train_jobs(0, sys.maxsize)) as batches,
        workload.stopwatch(batches, cfg.longest_s) as watch,
    ):
        row["first_batch_s"] = cfg.batch_size / watch.run(1, train=False)[0]
        if has_cache(loader):
            row["first_epoch_images_per_s"] = watch.run(plan.steps_per_epoch, whole=True)[0]
        watch.run(queued, train=False)  # what piled up at the start would flatter a repeat
        watch.run(cfg.warmup_steps)

        began, cpu = time.perf_counter(), cpu_seconds()
        speeds, waits = zip(*(watch.run(cfg.steps) for _ in range(cfg.repeats)))
        cores = (cpu_seconds() - cpu) / (time.perf_counter() - began)
        if cfg.alone_steps:
            watch.run(queued, train=False)
            alone = [watch.run(cfg.alone_steps, train=False)[0] for _ in range(cfg.repeats)]
            row.update(alone_images_per_s=harmonic_mean(alone), alone_repeats=alone)
    return row | {
        "images_per_s": harmonic_mean(speeds),
        "repeats": speeds,
        "data_wait": sum(w / s for w, s in zip(waits, speeds)) / sum(1 / s for s in speeds),
        "cpu_cores": sum(world.gather(cores)),
    }


def cpu_seconds() -> float:
    """Return the CPU time used so far by this rank and every process that it has started."""
    rank = psutil.Process()
    total = time.process_time() + sum(rank.cpu_times()[2:4])  # 2 and 3: children that have ended
    for child in rank.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total
