"""mixup and CutMix: each sample takes a share of its neighbour's image, and of its target.

Rows 0 and 1 are neighbours, then 2 and 3, and so on. No pair spans two ranks, if their batches are
even, so the result does not depend on the number of ranks.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F

from feedline.data.augment import Stage
from feedline.data.augment.operations import inside
from feedline.data.batch import Batch
from feedline.data.transfer import to_device


@dataclass
class Mix(Stage):
    mixup: float  # alpha; 0 is off
    cutmix: float
    classes: int
    draws = 4  # which of the two; the share; and the centre of the box

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        """Mix each sample with its neighbour. Class numbers become [N, classes] probabilities."""
        images, targets, skipped = batch.images, batch.targets, batch.skipped
        count, _, height, width = images.shape
        cut = draws[:, 0] < bool(self.cutmix) / (bool(self.cutmix) + bool(self.mixup))
        blend = ~cut * beta(self.mixup, draws[:, 1])  # a sample gets a blend, or a box

        size = np.array([[width], [height]])
        centre = np.floor(draws[:, 2:].T * size)
        reach = np.floor(cut * np.sqrt(beta(self.cutmix, draws[:, 1])) * size / 2)
        low, high = (centre - reach).clip(0, size), (centre + reach).clip(0, size)
        covered = (high - low).prod(axis=0) / (height * width)
        box = inside(np.vstack([low, high]), images)

        shares = torch.from_numpy(np.stack([blend, blend + covered])).float()
        of_pixels, of_target = to_device(shares, images.device)
        neighbour = (torch.arange(count, device=images.device) ^ 1).clamp(max=count - 1)
        images = images.lerp(images[neighbour], of_pixels[:, None, None, None] + box)
        if not targets.is_floating_point():  # float targets are mixed as they are
            targets = F.one_hot(targets, self.classes).float()
        return Batch(images, targets.lerp(targets[neighbour], of_target[:, None]), skipped)


def beta(alpha: float, draws: np.ndarray) -> np.ndarray:
    """Turn uniform draws into draws from Beta(alpha, alpha), or into zeros if `alpha` is 0."""
    if not alpha:
        return np.zeros_like(draws)
    return (1 + np.tanh(np.interp(draws, *logit_table(alpha)) / 2)) / 2


@cache
def logit_table(alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Return Beta's cumulative distribution at a grid of logits, where its density is smooth."""
    logits = np.linspace(-1, 1, 20_001) * (20 / alpha + 10 / np.sqrt(alpha))
    density = np.exp(-2 * alpha * (np.logaddexp(logits / 2, -logits / 2) - np.log(2)))
    return (density.cumsum() - density / 2) / density.sum(), logits
