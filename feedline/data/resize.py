"""Applies views (see crops.py) to pixels, and normalises them."""

from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.decoded import Decoded

HAS_TRITON = find_spec("triton") is not None


def resize(image: Tensor, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """Antialiased resizing of one [C, H, W] image, which keeps its dtype on the CPU."""
    if image.is_cuda and image.dtype == torch.uint8:  # interpolate takes uint8 only on the CPU
        return resize(image.float(), height, width, mode).clamp_(0, 255)
    return F.interpolate(image[None], (height, width), mode=mode, antialias=True)[0]


def shrink(image: Tensor, max_side: int) -> Tensor:
    """The image with its longer side at most `max_side`, in its own dtype."""
    if (factor := max_side / max(image.shape[1:])) >= 1:
        return image
    height, width = (max(1, round(side * factor)) for side in image.shape[1:])
    small = resize(image, height, width)
    return small if small.dtype == image.dtype else small.round().to(image.dtype)


def crop_one(
    image: Tensor, view: np.ndarray, out: tuple[int, int], affine: Tensor, mode: str
) -> Tensor:
    """float32 [C, *out], in plain PyTorch. `affine` is [2, C]: each channel's scale and shift."""
    left, top, width, height, new_width, new_height, x, y, flip = view.tolist()
    image = resize(image[:, top : top + height, left : left + width], new_height, new_width, mode)
    image = image[:, y : y + out[0], x : x + out[1]].contiguous()
    if flip:
        image = image.flip(2)
    scale, shift = affine[:, :, None, None]
    return (image.float() * scale).add_(shift)


def crop_many(
    decoded: Decoded, views: np.ndarray, out: tuple[int, int], affine: Tensor, mode: str
) -> Tensor:
    """float32 [N, C, *out] from images of any sizes, on the device that they are on."""
    if affine.is_cuda and HAS_TRITON:
        from feedline.data.kernel import fused_crop

        return fused_crop(decoded, views, out, affine, mode)
    return torch.stack(
        [crop_one(*pair, out, affine, mode) for pair in zip(decoded.images(), views)]
    )
