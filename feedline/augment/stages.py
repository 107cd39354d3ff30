"""Runs batches through a list of stages, and gives each sample its own random numbers."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch.profiler import record_function

from feedline.augment.erase import Erase
from feedline.augment.mix import Mix
from feedline.augment.pad import PadAndCrop
from feedline.augment.trivial import TrivialAugment
from feedline.data import plan
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.errors import UserError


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


def usual_stages(
    dataset: Dataset,
    device: torch.device,
    pad: int,
    trivial: bool,
    erase: float,
    mixup: float,
    cutmix: float,
) -> dict[str, Stage]:
    """Those that are switched on. conf/config.yaml explains each argument."""
    scale, shift = dataset.affine.to(device)[:, :, None, None]
    stages: dict[str, Stage] = {}
    if pad:
        stages["pad"] = PadAndCrop(pad, black=shift)
    if trivial:
        if dataset.dtype != torch.uint8 or dataset.shape[0] not in (1, 3):
            raise UserError(
                f"augment.trivial needs uint8 gray or RGB. The data has {dataset.kind}."
            )
        stages["trivial"] = TrivialAugment(scale, shift)
    if erase:
        stages["erase"] = Erase(erase)
    if mixup or cutmix:
        if not dataset.classes and isinstance(dataset.example_target, int):
            raise UserError("mixup and cutmix need to know the classes. Pass their names.")
        stages["mix"] = Mix(mixup, cutmix, len(dataset.classes))
    return stages
