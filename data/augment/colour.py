"""torchvision's ColorJitter, RandomGrayscale and GaussianBlur, with each sample's own draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.augment.operations import gray, per_sample
from feedline.data.batch import Batch
from feedline.data.transfer import to_device

SIGMA, RADIUS = (0.1, 2.0), 6  # of the blur, in pixels


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return images * factor


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return gray(images).mean(dim=(2, 3), keepdim=True).lerp(images, factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return gray(images).lerp(images, factor)


def hue(images: Tensor, turn: Tensor) -> Tensor:
    """Round the colour circle of HSV, which keeps each pixel's largest and smallest values."""
    if images.shape[1] == 1:
        return images
    (red, green, blue), top = images.split(1, dim=1), images.amax(dim=1, keepdim=True)
    span = top - images.amin(dim=1, keepdim=True)
    from_green = torch.where(top == green, blue - red + 2 * span, red - green + 4 * span)
    sixths = torch.where(top == red, green - blue, from_green) / span.clamp(min=1e-9) + 6 * turn
    place = (sixths + torch.arange(5, 0, -2, device=images.device)[:, None, None]) % 6
    return top - span * torch.minimum(place, 4 - place).clamp(0, 1)


@dataclass
class Jitter:
    strengths: Sequence[float]  # of brightness, contrast, saturation and hue
    scale: Tensor  # [C, 1, 1] each: the loader's normalisation, which is undone meanwhile
    shift: Tensor
    draws = 8  # an amount for each of the four, and their order
    validate = False

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        images = ((batch.images - self.shift) / (255 * self.scale)).clamp_(0, 1)
        high = np.array([1, 1, 1, 0]) + self.strengths
        low = np.append((2 - high[:3]).clip(0), -high[3])
        amounts = low + draws[:, :4] * (high - low)
        for due in draws[:, 4:].argsort(axis=1).T:
            for number, change in enumerate((brightness, contrast, saturation, hue)):
                if self.strengths[number] and len(rows := np.flatnonzero(due == number)):
                    chosen = to_device(torch.from_numpy(rows), images.device)
                    amount = per_sample(amounts[rows, number], images)
                    images[chosen] = change(images[chosen], amount).clamp_(0, 1)
        return batch._replace(images=self.shift.addcmul(images, 255 * self.scale))


@dataclass
class Gray:
    chance: float
    scale: Tensor
    shift: Tensor
    draws = 1
    validate = False

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        grays = self.shift.addcmul(gray((batch.images - self.shift) / self.scale), self.scale)
        chosen = per_sample(draws[:, 0] < self.chance, grays)
        return batch._replace(images=grays.where(chosen, batch.images))


@dataclass
class Blur:
    chance: float
    draws = 2  # whether at all, and the sigma
    validate = False

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        if not len(rows := np.flatnonzero(draws[:, 0] < self.chance)):
            return batch
        device, radius = batch.images.device, min(RADIUS, min(batch.images.shape[2:]) - 1)
        sigmas = np.interp(draws[rows, 1:], (0, 1), SIGMA)
        bells = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas) ** 2)
        weights = to_device(
            torch.from_numpy(bells / bells.sum(axis=1, keepdims=True)).float(), device
        )
        chosen = to_device(torch.from_numpy(rows), device)
        images = F.pad(batch.images[chosen], [radius] * 4, mode="reflect")
        for axis in 2, 3:  # not a convolution: cuDNN would search anew for each number of images
            length = batch.images.shape[axis]
            total = torch.zeros_like(images.narrow(axis, 0, length))
            for tap, weight in enumerate(weights.T):
                total.addcmul_(images.narrow(axis, tap, length), weight.view(-1, 1, 1, 1))
            images = total
        return batch._replace(images=batch.images.index_put((chosen,), images))
