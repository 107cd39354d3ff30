"""Chooses each image's crop from its size and its random draws, and applies a crop in PyTorch.

Every loader gets its crop parameters from this file, and so crops alike. kernel.py does the work
of `crop_one` for a whole batch on a GPU.

An image's crop parameters are a row of nine integers, which say:
    left, top, width, height   cut this box out of the image,
    new_width, new_height      resize it to this size,
    x, y                       take the output from here (what lies outside the image is black),
    flip                       and mirror it, if 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from feedline import keys
from feedline.errors import UserError

Pair = tuple[int, int]  # along the height, and along the width
Range = Annotated[Sequence[keys.Positive], Field(min_length=2, max_length=2)]
ATTEMPTS = 10  # at finding a random box that fits, as in torchvision
DRAWS = 2 * ATTEMPTS + 3  # an area and a ratio per attempt; then left, top and flip
LARGEST_ENLARGEMENT = 4_000_000  # pixels. Beyond it, only the part that is kept is computed


class Crop(Protocol):
    """A way to choose crops, such as the `_target_` of augment.train."""

    def __call__(self, sizes: np.ndarray, draws: np.ndarray, out: Pair) -> np.ndarray:
        """Return parameters [N, 9], from sizes [N, 2], draws [N, DRAWS] and the output's size."""


@keys.checked
@dataclass(frozen=True)
class RandomResizedCrop:
    """torchvision's RandomResizedCrop and RandomHorizontalFlip, for a whole batch at once."""

    scale: Range = (0.08, 1.0)
    ratio: Range | None = None  # by default from 3/4 to 4/3 of the output's own
    flip: keys.Share = 0.5

    def __post_init__(self) -> None:
        for name, pair in ("scale", self.scale), ("ratio", self.ratios((1, 1))):
            if np.shape(pair) != (2,) or not 0 < pair[0] <= pair[1]:
                raise UserError(f"augment.train.{name} must be [low, high], above 0, not {pair}.")

    def ratios(self, out: Sequence[int]) -> Sequence[float]:
        """Return the lowest and the highest width over height that a box may have."""
        return self.ratio or (3 / 4 * (out[1] / out[0]), 4 / 3 * (out[1] / out[0]))

    def area(self, height: np.ndarray, width: np.ndarray, out: Pair) -> np.ndarray:
        """Return the area that `scale` is a share of."""
        return height * width

    def __call__(self, sizes: np.ndarray, draws: np.ndarray, out: Pair) -> np.ndarray:
        full_height, full_width, ratio = sizes[:, :1], sizes[:, 1:], self.ratios(out)
        area = self.area(full_height, full_width, out)
        widths, heights = random_sizes(area, self.scale, ratio, draws)
        fits = (widths > 0) & (widths <= full_width) & (heights > 0) & (heights <= full_height)
        first = np.arange(len(sizes)), fits.argmax(axis=1)
        found = fits[first]

        # Where no attempt fits: the largest central box that has an allowed ratio.
        full_height, full_width = sizes.T
        widest = np.rint(full_height * ratio[1]).clip(1, full_width)
        tallest = np.rint(full_width / ratio[0]).clip(1, full_height)
        width = np.where(found, widths[first], widest)
        height = np.where(found, heights[first], tallest)
        slack_x, slack_y = full_width - width, full_height - height
        left = np.where(found, draws[:, -3] * (slack_x + 1), slack_x // 2)
        top = np.where(found, draws[:, -2] * (slack_y + 1), slack_y // 2)
        return as_params(left, top, width, height, out[1], out[0], 0, 0, draws[:, -1] < self.flip)


class RandomWindow(RandomResizedCrop):
    """A RandomResizedCrop whose `scale` is a share of the largest box of the output's shape.

    No near-square box holds 80 % of a 16:9 photo. Asked for one, RandomResizedCrop would give the
    same central box every time, and squeeze it as validation never does.
    """

    def area(self, height: np.ndarray, width: np.ndarray, out: Pair) -> np.ndarray:
        shape = out[1] / out[0]
        return np.minimum(height, width / shape) * np.minimum(width, height * shape)


@keys.checked
@dataclass(frozen=True)
class CentreCrop:
    """torchvision's Resize and CenterCrop. The output covers `fraction` of the shorter side."""

    fraction: keys.Fraction = 0.875
    flip: keys.Share = 0.0
    squash: bool = False  # cover `fraction` of both sides, whatever that does to the image's shape

    def __post_init__(self) -> None:
        if self.fraction is None or not 0 < self.fraction <= 1:
            raise UserError(f"A crop's fraction must be above 0 and at most 1: {self.fraction}.")

    def least_size(self, out: Sequence[int]) -> list[int]:
        """Return the height and width that an image is resized to cover, before `out` is cut."""
        return [int(side / self.fraction) for side in out]

    def __call__(self, sizes: np.ndarray, draws: np.ndarray, out: Pair) -> np.ndarray:
        height, width = sizes.T
        least_height, least_width = self.least_size(out)
        new_width = np.maximum(least_width, least_height * width // height)
        new_height = np.maximum(least_height, least_width * height // width)
        if self.squash:
            new_width[:], new_height[:] = least_width, least_height
        x, y = np.rint((new_width - out[1]) / 2), np.rint((new_height - out[0]) / 2)
        return as_params(0, 0, width, height, new_width, new_height, x, y, draws[:, -1] < self.flip)


@keys.checked
@dataclass(frozen=True)
class Fit:
    """Keeps the whole image, as large as fits in the output, between black borders."""

    flip: keys.Share = 0.0

    def __call__(self, sizes: np.ndarray, draws: np.ndarray, out: Pair) -> np.ndarray:
        height, width = sizes.T
        factor = np.minimum(out[0] / height, out[1] / width)
        new_height, new_width = np.rint(factor * sizes.T).clip(1)
        x, y = -((out[1] - new_width) // 2), -((out[0] - new_height) // 2)
        return as_params(0, 0, width, height, new_width, new_height, x, y, draws[:, -1] < self.flip)


def random_sizes(
    whole: np.ndarray | int, scale: Sequence[float], ratio: Sequence[float], draws: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two sides, [N, ATTEMPTS] each, of boxes with a random share of `whole` and ratio."""
    areas = whole * np.interp(draws[:, :ATTEMPTS], (0, 1), scale)
    ratios = np.exp(np.interp(draws[:, ATTEMPTS : 2 * ATTEMPTS], (0, 1), np.log(ratio)))
    return np.rint(np.sqrt(areas * ratios)), np.rint(np.sqrt(areas / ratios))


def changes_nothing(params: np.ndarray, sizes: np.ndarray, out: Pair) -> bool:
    """Return whether these crops leave images of these sizes, [N, 2], exactly as they are."""
    height, width = out
    whole = [0, 0, width, height, width, height, 0, 0, 0]
    return bool((params == whole).all() and (sizes == out).all())


def as_params(*columns: np.ndarray | int) -> np.ndarray:
    """Stack nine columns, each an array or one number for all, into int64 [N, 9]."""
    return np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.int64)


def resize(image: Tensor, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """Resize one [C, H, W] image with antialiasing. On the CPU it keeps its dtype."""
    if image.is_cuda and image.dtype == torch.uint8:  # interpolate takes uint8 only on the CPU
        return resize(image.float(), height, width, mode).clamp_(0, 255)
    return F.interpolate(image[None], (height, width), mode=mode, antialias=True)[0]


def shrunk_size(one: int, other: int, max_side: int | None) -> tuple[int, int]:
    """Return an image's two sides, once the longer is at most `max_side`."""
    factor = min(max_side / max(one, other), 1) if max_side else 1
    return max(1, round(one * factor)), max(1, round(other * factor))


def shrink(image: Tensor, max_side: int | None) -> Tensor:
    """Shrink an image so that its longer side is at most `max_side`, in its own dtype."""
    if not max_side or max(image.shape[1:]) <= max_side:
        return image
    small = resize(image, *shrunk_size(image.shape[1], image.shape[2], max_side))
    return small if small.dtype == image.dtype else small.round().to(image.dtype)


def crop_one(image: Tensor, params: np.ndarray, out: Pair, affine: Tensor, mode: str) -> Tensor:
    """Crop, resize, flip and normalise one image to float32 [C, *out], in plain PyTorch.

    `affine` is [2, C]: each channel's scale and shift.
    """
    left, top, width, height, new_width, new_height, x, y, flip = params.tolist()
    image = image[:, top : top + height, left : left + width]
    enlarging = new_height >= height and new_width >= width
    if new_height < out[0] or new_width < out[1]:
        borders = [-x, x + out[1] - new_width, -y, y + out[0] - new_height]
        image = F.pad(resize(image, new_height, new_width, mode), borders)
    elif enlarging and new_height * new_width > LARGEST_ENLARGEMENT:  # as for a long, thin strip
        image = enlarged_part(image, (new_height, new_width), (y, x), out, mode)
    else:
        image = resize(image, new_height, new_width, mode)[:, y : y + out[0], x : x + out[1]]
    image = image.contiguous()
    if flip:
        image = image.flip(2)
    scale, shift = affine[:, :, None, None]
    return (image.float() * scale).add_(shift)


def enlarged_part(image: Tensor, size: Pair, corner: Pair, out: Pair, mode: str) -> Tensor:
    """Compute only the `out` pixels from `corner` of what `resize` to a larger `size` gives."""
    part, radius = image, 2 if mode == "bicubic" else 1
    for axis in sorted((0, 1), key=lambda axis: -size[axis]):  # the long side first
        length = image.shape[axis + 1]
        centres = (corner[axis] + np.arange(out[axis]) + 0.5) * length / size[axis] - 0.5
        taps = np.arange(
            max(0, int(centres[0]) - radius), min(length, int(centres[-1]) + radius + 1)
        )
        d = np.abs(taps[:, None] - centres)
        cubic = np.where(d < 1, 1 + d * d * (1.5 * d - 2.5), (1 - d) * (2 - d).clip(0) ** 2 / 2)
        weights = cubic if mode == "bicubic" else (1 - d).clip(0)
        lines = part.movedim(axis + 1, 2)[..., taps[0] : taps[-1] + 1].float()
        part = (lines @ torch.from_numpy(weights / weights.sum(0)).to(lines)).movedim(2, axis + 1)
    return part.clamp(0, 255) if image.dtype == torch.uint8 else part
