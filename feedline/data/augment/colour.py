"""torchvision's ColorJitter, RandomGrayscale, GaussianBlur and RandomSolarize, sample by sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.augment import Stage
from feedline.data.augment.operations import gray, per_sample
from feedline.data.batch import Batch
from feedline.data.transfer import to_device
from feedline.data.uncropped import kernel_works

SIGMA, RADIUS = (0.1, 2.0), 6  # of the blur, in pixels


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return images * factor


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return gray(images).mean(dim=(2, 3), keepdim=True).lerp(images, factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return gray(images).lerp(images, factor)


def hue(images: Tensor, turn: Tensor) -> Tensor:
    """Turn the colours round HSV's circle, which keeps each pixel's largest and smallest values."""
    if images.shape[1] == 1:
        return images
    (red, green, blue), top = images.split(1, dim=1), images.amax(dim=1, keepdim=True)
    span = top - images.amin(dim=1, keepdim=True)
    from_green = torch.where(top == green, blue - red + 2 * span, red - green + 4 * span)
    sixths = torch.where(top == red, green - blue, from_green) / span.clamp(min=1e-9) + 6 * turn
    place = (sixths + torch.arange(5, 0, -2, device=images.device)[:, None, None]) % 6
    return top - span * torch.minimum(place, 4 - place).clamp(0, 1)


def fused(images: Tensor) -> ModuleType | None:
    """Return the module of fused kernels if they can run on these images, or else None."""
    if images.is_cuda and images.shape[1] == 3 and kernel_works(images.device):
        return import_module("feedline.data.augment.colour_kernels")
    return None


@dataclass
class Jitter(Stage):
    strengths: Sequence[float]  # of brightness, contrast, saturation and hue
    chance: float
    scale: Tensor  # [C, 1, 1] each: the loader's normalisation, which is undone meanwhile
    shift: Tensor

    def __post_init__(self) -> None:
        self.draws = 8 + (self.chance < 1)  # the four amounts, their order, and whether at all

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        high = np.array([1, 1, 1, 0]) + self.strengths
        low = np.append((2 - high[:3]).clip(0), -high[3])
        order = draws[:, 4:8].argsort(axis=1)  # each sample's operations, by number, in turn
        amounts = np.take_along_axis(low + draws[:, :4] * (high - low), order, axis=1)
        wanted = (np.array(self.strengths)[order] > 0) & (draws[:, -1:] < self.chance)
        order = np.where(wanted, order, -1)
        if kernels := fused(batch.images):
            images = kernels.recolour(batch.images, amounts, order, self.scale, self.shift)
            return replace(batch, images=images)

        images = ((batch.images - self.shift) / (255 * self.scale)).clamp_(0, 1)
        for due, amount in zip(order.T, amounts.T):
            for number, change in enumerate((brightness, contrast, saturation, hue)):
                if len(rows := np.flatnonzero(due == number)):
                    chosen = to_device(torch.from_numpy(rows), images.device)
                    changed = change(images[chosen], per_sample(amount[rows], images))
                    images[chosen] = changed.clamp_(0, 1)
        return replace(batch, images=self.shift.addcmul(images, 255 * self.scale))


@dataclass
class Gray(Stage):
    chance: float
    scale: Tensor
    shift: Tensor

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        if kernels := fused(batch.images):  # gray is a saturation of 0
            order = np.where((draws < self.chance) & [True, False, False, False], 2, -1)
            images = kernels.recolour(batch.images, 0 * order, order, self.scale, self.shift)
            return replace(batch, images=images)
        grays = self.shift.addcmul(gray((batch.images - self.shift) / self.scale), self.scale)
        chosen = per_sample(draws[:, 0] < self.chance, grays)
        return replace(batch, images=grays.where(chosen, batch.images))


@dataclass
class Blur(Stage):
    chance: float
    draws = 2  # whether at all, and the sigma

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        if not len(rows := np.flatnonzero(draws[:, 0] < self.chance)):
            return batch
        device, radius = batch.images.device, min(RADIUS, min(batch.images.shape[2:]) - 1)
        sigmas = np.interp(draws[rows, 1:], (0, 1), SIGMA)
        bells = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas) ** 2)
        bells /= bells.sum(axis=1, keepdims=True)
        if kernels := fused(batch.images):
            for_all = np.eye(2 * radius + 1)[[radius] * len(draws)]
            for_all[rows] = bells
            return replace(batch, images=kernels.blur(batch.images, for_all))
        weights = to_device(torch.from_numpy(bells).float(), device)
        chosen = to_device(torch.from_numpy(rows), device)
        images = F.pad(batch.images[chosen], [radius] * 4, mode="reflect")
        for axis in 2, 3:  # not a convolution: cuDNN would search anew for each number of images
            length = batch.images.shape[axis]
            total = torch.zeros_like(images.narrow(axis, 0, length))
            for tap, weight in enumerate(weights.T):
                total.addcmul_(images.narrow(axis, tap, length), weight.view(-1, 1, 1, 1))
            images = total
        return replace(batch, images=batch.images.index_put((chosen,), images))


@dataclass
class Solarize(Stage):
    chance: float
    scale: Tensor
    shift: Tensor

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        """Invert the levels of 128 and above, by mirroring them about the middle one, 127.5."""
        chosen = per_sample(draws[:, 0] < self.chance, batch.images)
        middle = self.shift + 127.5 * self.scale
        mirrored = batch.images.minimum(2 * middle - batch.images)
        return replace(batch, images=mirrored.where(chosen, batch.images))
