"""Pad-and-crop: torchvision's RandomCrop with padding, which shifts each image a little."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.batch import Batch
from feedline.data.transfer import to_device


@dataclass
class PadAndCrop:
    pad: int
    black: Tensor  # [C, 1, 1]: a pixel of 0, normalised
    draws = 2
    validate = False

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        count, _, height, width = batch.images.shape
        places = np.vstack([np.arange(count), (draws.T * (2 * self.pad + 1)).astype(np.int64)])
        sample, top, left = to_device(torch.from_numpy(places), batch.images.device)
        padded = F.pad(batch.images - self.black, [self.pad] * 4)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)  # a view of every possible crop
        return replace(batch, images=windows[sample, :, top, left] + self.black)
