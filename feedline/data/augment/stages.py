"""Runs batches through a list of stages, and gives each sample its own random numbers."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch.profiler import record_function

from feedline.data import plan
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job


class Stage(Protocol):
    draws: int  # how many random numbers each sample needs
    validate: bool  # whether validation batches go through it too

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        """`draws` is [N, self.draws], from [0, 1). It must not make the host wait for the GPU."""


@dataclass
class Augment:
    """All that happens to a data set's batches once a loader has brought them to the device."""

    dataset: Dataset
    device: torch.device
    stages: dict[str, Stage]  # in order. The name seeds the stage's draws
    layout: torch.memory_format = torch.preserve_format  # by default, as the loader left them

    def __call__(self, batch: Batch, job: Job) -> Batch:
        return self.through(self.stages, batch, job)

    def through(self, stages: dict[str, Stage], batch: Batch, job: Job, view: int = 0) -> Batch:
        training = job.split == "train"
        key = [self.dataset.seed, job.epoch] * training + [view] * (view > 0)  # all validate alike
        for name, stage in stages.items():
            if training or stage.validate:
                draws = plan.uniform(job.indices, stage.draws, "augment", name, *key)
                with record_function(f"augment: {name}"):
                    batch = stage(batch, draws)
        if self.layout == torch.preserve_format:
            return batch
        return replace(batch, images=batch.images.contiguous(memory_format=self.layout))

    def blank(self) -> Any:
        """Two empty validation images, as the model would get them."""
        images = torch.zeros(2, *self.dataset.shapes["val"], device=self.device)
        batch, job = Batch(images, images.new_zeros(2), {}), Job("val", 0, np.arange(2))
        return self.through(self.stages, batch, job).images
