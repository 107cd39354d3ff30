"""The stages that flip, turn, shift or erase a part of each image, at random."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.augment import Stage
from feedline.data.augment.operations import inside, per_sample, turned
from feedline.data.batch import Batch
from feedline.data.images.crops import ATTEMPTS, random_sizes
from feedline.data.points import Points
from feedline.data.transfer import to_device

ERASE_SCALE = 0.02, 0.33  # an erased box's share of the area
ERASE_RATIO = 0.3, 3.3  # and its height over its width


@dataclass
class VerticalFlip(Stage):
    chance: float

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        chosen = per_sample(draws[:, 0] < self.chance, images := batch.images)
        return replace(batch, images=images.flip(2).where(chosen, images))

    def move(self, points: Points, draws: np.ndarray) -> None:
        points.mirror(1, draws[:, 0] < self.chance)


@dataclass
class QuarterTurns(Stage):
    """Turns each image by 0, 90, 180 or 270 degrees."""

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        images, turns = batch.images, (4 * draws[:, 0]).astype(int)
        for count in 1, 2:
            images = images.rot90(count, (2, 3)).where(
                per_sample(turns & count > 0, images), images
            )
        return replace(batch, images=images)

    def move(self, points: Points, draws: np.ndarray) -> None:
        points.rotate(90 * (4 * draws[:, 0]).astype(int))


@dataclass
class Rotate(Stage):
    """torchvision's RandomRotation."""

    degrees: float
    black: Tensor  # [C, 1, 1]: a pixel of 0, normalised
    mode: str = "bilinear"

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        angles = per_sample(self.degrees * (2 * draws[:, 0] - 1), batch.images)
        return replace(
            batch, images=turned(batch.images - self.black, angles, self.mode) + self.black
        )

    def move(self, points: Points, draws: np.ndarray) -> None:
        points.rotate(self.degrees * (2 * draws[:, 0] - 1))


@dataclass
class PadAndCrop(Stage):
    """torchvision's RandomCrop with padding, which shifts each image a little."""

    pad: int
    black: Tensor  # [C, 1, 1]: a pixel of 0, normalised
    draws = 2

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        count, _, height, width = batch.images.shape
        places = np.vstack([np.arange(count), (draws.T * (2 * self.pad + 1)).astype(np.int64)])
        sample, top, left = to_device(torch.from_numpy(places), batch.images.device)
        padded = F.pad(batch.images - self.black, [self.pad] * 4)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)  # a view of every possible crop
        return replace(batch, images=windows[sample, :, top, left] + self.black)

    def move(self, points: Points, draws: np.ndarray) -> None:
        points.cut((draws[:, ::-1] * (2 * self.pad + 1)).astype(np.int64) - self.pad, points.size)


@dataclass
class Erase(Stage):
    """torchvision's RandomErasing, with its default sizes."""

    chance: float
    draws = 2 * ATTEMPTS + 3  # an area and a ratio per attempt; then left, top and whether at all

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        full_height, full_width = batch.images.shape[2:]
        heights, widths = random_sizes(full_height * full_width, ERASE_SCALE, ERASE_RATIO, draws)
        fits = (heights < full_height) & (widths < full_width)
        first = np.arange(len(draws)), fits.argmax(axis=1)
        wanted = fits[first] & (draws[:, -1] < self.chance)
        height, width = heights[first] * wanted, widths[first] * wanted
        left = np.floor(draws[:, -3] * (full_width - width + 1))
        top = np.floor(draws[:, -2] * (full_height - height + 1))
        box = inside(np.stack([left, top, left + width, top + height]), batch.images)
        return replace(batch, images=batch.images.where(~box, 0))  # 0 is the mean colour
