"""torchvision's RandomErasing, with its default sizes, for a whole batch at once."""

from dataclasses import dataclass, replace

import numpy as np

from feedline.data.augment.operations import inside
from feedline.data.batch import Batch
from feedline.data.images.crops import ATTEMPTS, random_sizes

SCALE, RATIO = (0.02, 0.33), (0.3, 3.3)  # a box's share of the area, and its height over its width


@dataclass
class Erase:
    chance: float
    draws = 2 * ATTEMPTS + 3  # an area and a ratio per attempt; then left, top and whether at all
    validate = False

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        full_height, full_width = batch.images.shape[2:]
        heights, widths = random_sizes(full_height * full_width, SCALE, RATIO, draws)
        fits = (heights < full_height) & (widths < full_width)
        first = np.arange(len(draws)), fits.argmax(axis=1)
        wanted = fits[first] & (draws[:, -1] < self.chance)
        height, width = heights[first] * wanted, widths[first] * wanted
        left = np.floor(draws[:, -3] * (full_width - width + 1))
        top = np.floor(draws[:, -2] * (full_height - height + 1))
        box = inside(np.stack([left, top, left + width, top + height]), batch.images)
        return replace(batch, images=batch.images.where(~box, 0))  # 0 is the mean colour
