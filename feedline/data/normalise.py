"""From pixel values to what the model sees: one multiplication and one addition per channel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from feedline.errors import UserError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def normalisation(
    channels: int, dtype: torch.dtype, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Tensor:
    """[2, channels]: each channel's scale and shift. Float images are taken as already scaled."""
    usual: tuple[Sequence[float], Sequence[float]]
    if dtype.is_floating_point:
        top, usual = 1, ([0.0], [1.0])
    elif channels == 3:
        top, usual = 255, (IMAGENET_MEAN, IMAGENET_STD)
    else:
        top, usual = 255, ([sum(IMAGENET_MEAN) / 3], [sum(IMAGENET_STD) / 3])
    try:
        shift = torch.tensor(usual[0] if mean is None else mean).float().expand(channels)
        spread = torch.tensor(usual[1] if std is None else std).float().expand(channels)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"augment.mean and augment.std need one number, or one for each of {channels} channels."
        ) from None
    if not (spread > 0).all():
        raise UserError(f"augment.std must be above 0, not {std}.")
    return torch.stack([1 / (top * spread), -shift / spread])
