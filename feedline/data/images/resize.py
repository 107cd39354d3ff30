"""Applies views (see crops.py) to pixels, and normalises them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_ENLARGEMENT = 4_000_000  # pixels. Beyond it, only the part that is kept is computed


def resize(image: Tensor, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """Antialiased resizing of one [C, H, W] image, which keeps its dtype on the CPU."""
    if image.is_cuda and image.dtype == torch.uint8:  # interpolate takes uint8 only on the CPU
        return resize(image.float(), height, width, mode).clamp_(0, 255)
    return F.interpolate(image[None], (height, width), mode=mode, antialias=True)[0]


def shrunk_size(one: int, other: int, max_side: int | None) -> tuple[int, int]:
    """An image's two sides, once the longer is at most `max_side`."""
    factor = min(max_side / max(one, other), 1) if max_side else 1
    return max(1, round(one * factor)), max(1, round(other * factor))


def shrink(image: Tensor, max_side: int | None) -> Tensor:
    """The image with its longer side at most `max_side`, in its own dtype."""
    if not max_side or max(image.shape[1:]) <= max_side:
        return image
    small = resize(image, *shrunk_size(image.shape[1], image.shape[2], max_side))
    return small if small.dtype == image.dtype else small.round().to(image.dtype)


def crop_one(
    image: Tensor, view: np.ndarray, out: tuple[int, int], affine: Tensor, mode: str
) -> Tensor:
    """float32 [C, *out], in plain PyTorch. `affine` is [2, C]: each channel's scale and shift."""
    left, top, width, height, new_width, new_height, x, y, flip = view.tolist()
    image = image[:, top : top + height, left : left + width]
    enlarging = new_height >= height and new_width >= width
    if new_height < out[0] or new_width < out[1]:
        borders = [-x, x + out[1] - new_width, -y, y + out[0] - new_height]
        image = F.pad(resize(image, new_height, new_width, mode), borders)
    elif enlarging and new_height * new_width > LARGEST_ENLARGEMENT:  # as for a long, thin strip
        from feedline.data.images.strips import enlarged_part

        image = enlarged_part(image, (new_height, new_width), (y, x), out, mode)
    else:
        image = resize(image, new_height, new_width, mode)[:, y : y + out[0], x : x + out[1]]
    image = image.contiguous()
    if flip:
        image = image.flip(2)
    scale, shift = affine[:, :, None, None]
    return (image.float() * scale).add_(shift)
