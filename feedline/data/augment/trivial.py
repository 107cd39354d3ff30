"""torchvision's TrivialAugmentWide: one random operation, at a random strength, for each image.

The batch is sorted by operation, and each operation is called once, on its group. They all take
images of [N, C, H, W], in whole levels from 0 to 255, and strengths of [N, 1, 1, 1], from -1 to 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.augment import Stage
from feedline.data.augment.operations import gray, turned, warp
from feedline.data.batch import Batch
from feedline.data.transfer import to_device

STRENGTHS = 31  # on each side of zero, counting it


def shear_x(images: Tensor, strength: Tensor) -> Tensor:
    return warp(images, lambda x, y: (x + 0.99 * strength * (y + images.shape[2] / 2), y))


def shear_y(images: Tensor, strength: Tensor) -> Tensor:
    return warp(images, lambda x, y: (x, y + 0.99 * strength * (x + images.shape[3] / 2)))


def translate_x(images: Tensor, strength: Tensor) -> Tensor:
    return warp(images, lambda x, y: (x - (32 * strength).trunc(), y))


def translate_y(images: Tensor, strength: Tensor) -> Tensor:
    return warp(images, lambda x, y: (x, y - (32 * strength).trunc()))


def rotate(images: Tensor, strength: Tensor) -> Tensor:
    return turned(images, 135 * strength)


def away_from(dull: Tensor, images: Tensor, strength: Tensor) -> Tensor:
    """Move images away from a dull version of them; or towards it, if the strength is negative."""
    return (images + 0.99 * strength * (images - dull)).clamp(0, 255)


def brightness(images: Tensor, strength: Tensor) -> Tensor:
    return away_from(images.new_zeros(()), images, strength)


def colour(images: Tensor, strength: Tensor) -> Tensor:
    return away_from(gray(images), images, strength)


def contrast(images: Tensor, strength: Tensor) -> Tensor:
    return away_from(gray(images).mean(dim=(2, 3), keepdim=True), images, strength)


def sharpness(images: Tensor, strength: Tensor) -> Tensor:
    inner = ..., slice(1, -1), slice(1, -1)  # the border stays as it is
    # Not a convolution: cuDNN would search for a kernel at each new size of the group.
    smooth = images.clone()
    smooth[inner] = ((9 * F.avg_pool2d(images, 3, 1, padding=1) + 4 * images) / 13)[inner]
    return away_from(smooth, images, strength)


def posterize(images: Tensor, strength: Tensor) -> Tensor:
    dropped_bits = (6 * strength.abs()).round().int()
    return (images.int() >> dropped_bits << dropped_bits).float()


def solarize(images: Tensor, strength: Tensor) -> Tensor:
    return images.where(images < 255 * (1 - strength.abs()), 255 - images)


def autocontrast(images: Tensor, _strength: Tensor) -> Tensor:
    low, high = images.amin(dim=(2, 3), keepdim=True), images.amax(dim=(2, 3), keepdim=True)
    return images.where(low == high, (images - low) * (255 / (high - low)))


def equalize(images: Tensor, _strength: Tensor) -> Tensor:
    """Replace each channel's levels by their counts of darker pixels, scaled as Pillow does it."""
    levels = images.flatten(2).long()
    counts = levels.new_zeros(*levels.shape[:2], 256)
    counts.scatter_add_(2, levels, levels.new_ones(()).expand_as(levels))
    darker = counts.cumsum(dim=2) - counts
    step = darker.gather(2, levels.amax(dim=2, keepdim=True)) // 255
    table = ((darker + step // 2) // step.clamp(min=1)).clamp(max=255)
    return levels.where(step == 0, table.gather(2, levels)).view(images.shape).float()


def identity(images: Tensor, _strength: Tensor) -> Tensor:
    return images


OPERATIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    *(identity, shear_x, shear_y, translate_x, translate_y, rotate),
    *(brightness, colour, contrast, sharpness, posterize, solarize, autocontrast, equalize),
)


@dataclass
class TrivialAugment(Stage):
    scale: Tensor  # [C, 1, 1] each: the loader's normalisation, which is undone meanwhile
    shift: Tensor
    draws = 3  # the operation, its strength and the sign of that

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        device = batch.images.device
        chosen = (draws[:, 0] * len(OPERATIONS)).astype(np.int64)
        signed = np.copysign(np.floor(draws[:, 1] * STRENGTHS) / (STRENGTHS - 1), draws[:, 2] - 0.5)
        order = np.argsort(chosen, kind="stable")
        there, back = to_device(torch.from_numpy(np.stack([order, np.argsort(order)])), device)
        strengths = to_device(torch.from_numpy(signed[order]).float(), device).view(-1, 1, 1, 1)

        levels = ((batch.images[there] - self.shift) / self.scale).round_().clamp_(0, 255)
        sizes = np.bincount(chosen, minlength=len(OPERATIONS)).tolist()
        groups = zip(OPERATIONS, levels.split(sizes), strengths.split(sizes))
        done = [operation(group, strength) for operation, group, strength in groups if len(group)]
        return replace(batch, images=self.shift.addcmul(torch.cat(done)[back], self.scale))
