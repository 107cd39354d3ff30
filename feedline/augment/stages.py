"""Runs batches through a list of stages, and gives each sample its own random numbers."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch.profiler import record_function

from feedline.data import plan
from feedline.data.batch import Batch
from feedline.data.plan import Job


class Stage(Protocol):
    draws: int  # how many random numbers each sample needs
    validate: bool  # whether validation batches go through it too

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        """`draws` is [N, self.draws], from [0, 1). It must not make the host wait for the GPU."""


@dataclass
class Augment:
    stages: dict[str, Stage]  # in order. The name seeds the stage's draws
    seed: int

    def __call__(self, batch: Batch, job: Job) -> Batch:
        training = job.split == "train"
        for name, stage in self.stages.items():
            if training or stage.validate:
                key = (self.seed, job.epoch) if training else ()  # every run validates alike
                draws = plan.uniform(job.indices, stage.draws, "augment", name, *key)
                with record_function(f"augment: {name}"):
                    batch = stage(batch, draws)
        return batch
