"""Times a supply of batches under the training step of train.py."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat, tee
from typing import Any

import torch
from omegaconf import DictConfig

from feedline import world
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.data.feed import Stream
from feedline.data.plan import Job
from feedline.errors import UserError, message_of
from feedline.graphs import warm_up_steps
from feedline.speed import Clock
from feedline.stall import StallTimer
from feedline.training import acceleration, inputs, tasks
from feedline.training.acceleration import MixedPrecision
from feedline.training.misfits import explained
from feedline.training.networks import make_network
from feedline.training.optim import ModelEma, make_optimizer, make_scheduler, scale_rates


class Workload:
    """The parts of train.py, put together to be timed. It trains, at the first step's rate."""

    def __init__(
        self,
        cfg: DictConfig,
        start: StartingPoint,
        device: torch.device,
        wrap: Callable[..., Any],
        train_step: Callable[..., Any],
    ) -> None:
        loader, _ = inputs.make_loaders(cfg, start, device)
        self.dataset, self.plan, self.device = loader.feed.dataset, loader.feed.plan, device
        self.amp, self.augment = MixedPrecision(cfg.precision, device), loader.feed.make_augment()
        self.task = tasks.make_task(cfg, loader)
        self.network = make_network(cfg, start, self.task, loader)
        cfg = acceleration.choose_compile(inputs.choose_loader(cfg, loader, self.network), loader)
        self.cfg = cfg = inputs.with_inferred_keys(cfg, loader)
        tasks.set_up(self.task, self.network)
        self.ema = ModelEma(self.network, cfg.ema_decay)
        self.model = wrap(self.network, cfg)
        self.optimizer = make_optimizer(cfg, self.network, self.task)
        self.scheduler = make_scheduler(cfg, self.optimizer, self.plan.steps_per_epoch)
        scale_rates(self.optimizer, self.scheduler)
        self.train_step = acceleration.accelerate_step(train_step, cfg)

    @cached_property
    def first_batch(self) -> Batch:
        """The plan's first batch, made without a loader, and kept on the device for reuse."""
        job = next(self.plan.train_jobs(0, 1))
        return self.augment(self.dataset.make_on_cpu(job).to(self.device), job)

    def step(self, batch: Batch, number: int = 1) -> None:
        self.train_step(self.model, self.task, self.optimizer, self.amp, batch, number, self.cfg)
        self.ema.update(number)
        tasks.after_step(self.task, self.network, number)

    def warm_up(self) -> None:
        """Compile, record any graph, and take the model's memory."""
        for _ in range(warm_up_steps(self.device)):
            self.step(self.first_batch)

    @contextmanager
    def loading(self, loader: DictConfig, jobs: Iterator[Job]) -> Iterator[Iterator[Batch]]:
        """Yield an iterator of a batch for each job. The end of the block stops the loader."""
        jobs, ahead = tee(jobs)
        augment = replace(self.augment, without=loader.get("colour", ()))  # a rival may do these
        stream = Stream(inputs.make_strategy(loader), augment, lambda _: enumerate(ahead))
        gc.freeze()  # as in training
        try:
            with closing(stream):
                yield (stream.get(number) for number, _ in enumerate(jobs))
        finally:
            gc.unfreeze()

    @contextmanager
    def stopwatch(
        self, batches: Iterator[Batch] | None = None, longest: float = math.inf
    ) -> Iterator["Stopwatch"]:
        """Yield a stopwatch for these batches or, without any, for the ceiling."""
        timer = StallTimer(self.cfg.stall_timeout)
        with closing(timer), explained(self.cfg, self.network, self.task):
            yield Stopwatch(self, self.step, batches or repeat(self.first_batch), timer, longest)


@dataclass
class Stopwatch:
    """Feeds `step` from `batches`. Every rank must make the same calls, and gets one result.

    If the loader fails on one rank, that rank finishes its steps on `first_batch`, so that the
    others are not left waiting for its gradients. Then all raise the same UserError.
    """

    workload: Workload
    step: Callable[[Batch], Any]
    batches: Iterator[Batch]
    timer: StallTimer
    longest: float  # seconds, for one call of `run`
    failure: str | None = None

    def next_batch_or_fallback(self) -> Batch:
        try:
            return self.workload.first_batch if self.failure else next(self.batches)
        except Exception as error:
            self.failure = message_of(error)
            return self.workload.first_batch

    def run(self, steps: int, train: bool = True, whole: bool = False) -> tuple[float, float]:
        """Step on all ranks together. Return images a second, and the worst share of waiting."""
        clock = Clock(self.workload.device)
        # Several ranks could not agree on where to stop without waiting for each other.
        end = math.inf if whole or world.size() > 1 else time.monotonic() + self.longest
        for done in range(1, steps + 1):
            with clock.waiting(), self.timer.waiting():
                batch = self.next_batch_or_fallback()
            if train:
                self.step(batch)
            if time.monotonic() > end:
                steps = done
                break
        waits, busy = clock.read().sum(axis=2)  # by rank
        if failures := [*filter(None, world.gather(self.failure))]:
            raise UserError(failures[0])
        seconds = float(max(waits + busy))
        return steps * self.workload.plan.batch_size / seconds, float(max(waits)) / seconds
