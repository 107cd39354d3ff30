"""loader=auto: a short trial of each candidate, which leaves no trace on the training."""

import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np
import torch
from omegaconf import DictConfig

from feedline import machine, world
from feedline.config.nodes import has_cache, loader_named, updated
from feedline.data import cache
from feedline.data.dataset import Dataset
from feedline.data.plan import Job, Plan
from feedline.errors import UserError
from feedline.logs import log, silenced
from feedline.speed import timing
from feedline.training import inputs
from feedline.training.learner import Learner, Step
from feedline.training.rehearsal import warm_up

GOOD_ENOUGH = 0.95  # of the ceiling: the trial is too short to tell anything finer
GLANCE = 1 / 16  # of a stretch: timed first, to see whether a whole one would take too long
FAR_SLOWER = 8  # a loader this many times slower than expected is timed on fewer batches


def choose(
    loader: DictConfig, dataset: Dataset, plan: Plan, learner: Learner, train_step: Step | None
) -> DictConfig:
    """`loader` itself, unless it lists candidates. Every rank gets the same answer."""
    if "candidates" not in loader:
        return loader
    began = time.monotonic()
    candidates = [loader_named(entry, learner.cfg) for entry in loader.candidates]
    workers = min(world.gather(inputs.workers_of(loader)))
    if train_step is None:
        log.info(f"There is no training to time: using loader={candidates[-1].name}.")
        return updated(candidates[-1], {"workers": workers})
    ceiling = timing.ceiling(learner, train_step, dataset)
    log.info(f"Trying loaders. With no loading at all: {ceiling:,.0f} images/s.")
    trial = Trial(dataset, plan, learner, train_step, ceiling)
    results: list[tuple[float, DictConfig]] = []
    failures = []

    def attempt(candidate: DictConfig, workers: int) -> None:
        out_of_time = world.largest(time.monotonic() - began > loader.seconds)
        if results and (out_of_time or results[0][0] >= GOOD_ENOUGH * ceiling):
            return
        candidate = updated(candidate, {"workers": workers})
        try:
            with silenced():
                speed = trial.whole_run_speed(candidate)
        except UserError as error:
            log.info(f"  {candidate.name} failed: {str(error).splitlines()[0]}")
            failures.append(error)
        else:
            log.info(f"  {candidate.name}, {workers} workers: {speed:,.0f} images/s")
            results.append((speed, candidate))
            results.sort(key=lambda result: -result[0])
        machine.release_memory()
        warm_up(learner, train_step)  # the model takes its own memory back

    for candidate in candidates:
        attempt(candidate, workers if candidate.workers is None else candidate.workers)
    if not results:
        raise failures[0]
    if loader.workers is None and workers > 1:  # fewer leave more of the CPU to the loop itself
        attempt(results[0][1], workers // 2)
    best, seconds = results[0][1], time.monotonic() - began
    log.info(f"Chose loader={best.name} loader.workers={best.workers}, in {seconds:.0f} s.")
    return best


@dataclass
class Trial:
    dataset: Dataset
    plan: Plan
    learner: Learner
    train_step: Step
    pace: float  # images a second to expect, which sets the length of a stretch

    def whole_run_speed(self, loader: DictConfig) -> float:
        """Images a second, as expected over all the epochs of this run."""
        # Workers deliver in rounds, so time whole rounds, unless the model is too slow for that.
        wanted = timing.STRETCH * self.pace / self.plan.batch_size
        one_round = max(1, min(loader.workers, int(4 * wanted)))
        steps = one_round * math.ceil(wanted / one_round)
        epochs = inputs.last_step(self.learner.cfg, self.plan) / self.plan.steps_per_epoch
        hits = self.hit_rate(loader, epochs)
        glance = one_round * math.ceil(GLANCE * wanted / one_round)
        jobs = self.jobs(one_round + glance + steps, hits)
        with timing.stopwatch(self.learner, self.train_step, self.dataset, loader, jobs) as watch:
            watch.run(one_round)
            pace = watch.run(glance)[0]
            if pace * FAR_SLOWER > self.pace:
                first = later = watch.run(steps)[0]
                if hits:
                    watch.run(one_round)
                    later = watch.run(steps)[0]
                return epochs / (1 / first + (epochs - 1) / later)
        return replace(self, pace=pace).whole_run_speed(loader)  # or it would use up the trial

    def hit_rate(self, loader: DictConfig, epochs: float) -> float:
        """The share of samples that would come from the loader's cache after the first epoch."""
        if not has_cache(loader) or epochs <= 1:
            return 0
        home = self.learner.device if loader.on_gpu else torch.device("cpu")
        needed = cache.bytes_needed(self.dataset, loader.max_side)
        fits = cache.budget(home, loader.budget_gb, needed) / needed
        # Where there are several caches, each meets only its own part of an epoch.
        part = (world.local_size() if home.type == "cpu" else 1) / world.size()
        met = 1 - (1 - part) ** np.arange(1, math.ceil(epochs))
        return min(world.gather(float(np.minimum(met, fits).mean())))

    def jobs(self, count: int, hits: float) -> Iterator[Job]:
        """Two epochs in miniature: `count` new batches, then ones that are partly seen before."""
        fresh = self.plan.train_jobs(0, sys.maxsize)
        first = list(islice(fresh, count))
        yield from first
        for old, new in zip(cycle(first), fresh):
            seen = round(hits * len(old.indices))
            yield replace(new, indices=np.concatenate([old.indices[:seen], new.indices[seen:]]))
