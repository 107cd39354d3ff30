"""Times a loader under the real training step. bench.py, loader=auto and every run use it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat

from omegaconf import DictConfig

from feedline import heartbeat, world
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.errors import UserError, message_of
from feedline.speed.clock import Clock
from feedline.training import inputs
from feedline.training.learner import Learner, Step
from feedline.training.rehearsal import rehearsal

STRETCH = 0.6  # seconds of training to time at once


@dataclass
class Stopwatch:
    """Feeds `train_step` from `batches`. Every rank must make the same calls, and gets one result.

    If the loader fails on one rank, that rank finishes the stretch on the `spare` batch, so that
    the others are not left waiting for its gradients. Then all raise the same UserError.
    """

    learner: Learner
    train_step: Step
    spare: Batch
    batches: Iterator[Batch]
    failure: str | None = None

    def next_batch(self) -> Batch:
        try:
            return self.spare if self.failure else next(self.batches)
        except Exception as error:
            self.failure = message_of(error)
            return self.spare

    def run(self, steps: int, train: bool = True) -> tuple[float, float]:
        """Images a second over all ranks, and the worst rank's share of time spent waiting."""
        clock = Clock(self.learner.device, started=True)
        for _ in range(steps):
            with clock.waiting():
                batch = self.next_batch()
            heartbeat.beat()
            if train:
                self.train_step(self.learner, batch, 1)
        ranks, failures = zip(*world.gather((clock.read(), self.failure)))
        if any(failures):
            raise UserError(next(filter(None, failures)))
        seconds, wait = max(rank.total for rank in ranks), max(rank.wait_share for rank in ranks)
        return steps * self.learner.cfg.batch_size / seconds, wait


@contextmanager
def stopwatch(
    learner: Learner,
    train_step: Step,
    dataset: Dataset,
    loader: DictConfig | None = None,
    jobs: Iterator[Job] | None = None,
) -> Iterator[Stopwatch]:
    """A stopwatch on `loader`; with none, on the ceiling. The learner is left as it was."""
    with rehearsal(learner) as spare, heartbeat.expecting_beats():
        if loader is None or jobs is None:
            yield Stopwatch(learner, train_step, spare, repeat(spare))
        else:
            with inputs.start_loader(loader, dataset, jobs, learner) as batches:
                yield Stopwatch(learner, train_step, spare, batches)


def ceiling(learner: Learner, train_step: Step, dataset: Dataset) -> float:
    """Images a second with no loading at all, from one short stretch."""
    with stopwatch(learner, train_step, dataset) as watch:
        glance = watch.run(1)[0]
        steps = math.ceil(STRETCH * glance / learner.cfg.batch_size)
        return watch.run(steps)[0] if steps > 1 else glance
