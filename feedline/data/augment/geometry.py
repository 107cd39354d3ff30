"""Flips and turns, each sample's own."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from feedline.data.augment.operations import per_sample, turned
from feedline.data.batch import Batch


@dataclass
class VerticalFlip:
    chance: float
    draws = 1
    validate = False

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        chosen = per_sample(draws[:, 0] < self.chance, images := batch.images)
        return replace(batch, images=images.flip(2).where(chosen, images))


@dataclass
class QuarterTurns:
    draws = 1
    validate = False

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        images, turns = batch.images, (4 * draws[:, 0]).astype(int)
        for count in 1, 2:
            images = images.rot90(count, (2, 3)).where(
                per_sample(turns & count > 0, images), images
            )
        return replace(batch, images=images)


@dataclass
class Rotate:
    """torchvision's RandomRotation."""

    degrees: float
    black: Tensor  # [C, 1, 1]: a pixel of 0, normalised
    mode: str = "bilinear"
    draws = 1
    validate = False

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        angles = per_sample(self.degrees * (2 * draws[:, 0] - 1), batch.images)
        return replace(
            batch, images=turned(batch.images - self.black, angles, self.mode) + self.black
        )
