"""Works out the normalisation of pixels: one multiplication and one addition per channel."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from feedline.errors import UserError

Statistics = tuple[Sequence[float], Sequence[float]]  # each channel's mean and standard deviation
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def usual_statistics(channels: int, dtype: torch.dtype, rgb: Statistics) -> Statistics:
    """Return the default mean and std for these images: `rgb`, fitted to their channels.

    Float images are taken as already scaled.
    """
    if dtype.is_floating_point:
        return [0.0], [1.0]
    return rgb if channels == len(rgb[0]) else ([fmean(rgb[0])], [fmean(rgb[1])])


def normalisation(
    channels: int, dtype: torch.dtype, mean: Sequence[float], std: Sequence[float]
) -> Tensor:
    """Return [2, channels]: the scale and the shift that normalise each channel's pixels."""
    try:
        shift, spread = (torch.tensor(each).float().expand(channels) for each in (mean, std))
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"augment.mean and augment.std need one number, or one for each of {channels} channels."
        ) from None
    if not (spread > 0).all():
        raise UserError(f"augment.std must be above 0, not {std}.")
    top = 1 if dtype.is_floating_point else 255
    return torch.stack([1 / (top * spread), -shift / spread])


def check_scale(dtype: torch.dtype, mean: Any, std: Any) -> None:
    """Refuse a mean or std in levels of 255, which would train, badly and without a word."""
    for name, values in ("mean", mean), ("std", std):
        if dtype == torch.uint8 and torch.tensor(values).abs().max() > 1:
            raise UserError(
                f"augment.{name}={values}: it is on a scale from 0 to 1. Divide it by 255."
            )


def to_unit_range(images: Tensor) -> Tensor:
    """Stretch float images for showing: their lowest value becomes 0, and their highest 1."""
    return (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
