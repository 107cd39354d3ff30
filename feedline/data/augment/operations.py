"""Operations on [N, C, H, W] images that several stages need."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.transfer import to_device


def inside(boxes: np.ndarray, images: Tensor) -> Tensor:
    """Return which pixels lie in each box, as bool [N, 1, H, W].

    `boxes` is [4, N]: the left, top, right and bottom of each.
    """
    edges = to_device(torch.from_numpy(boxes.astype(np.int64)), images.device)
    left, top, right, bottom = edges[:, :, None, None, None]
    y = torch.arange(images.shape[2], device=images.device)[:, None]
    x = torch.arange(images.shape[3], device=images.device)
    return ((left <= x) & (x < right)) & ((top <= y) & (y < bottom))


def per_sample(values: np.ndarray, images: Tensor) -> Tensor:
    """Move [N] values from the host to the images' device, as [N, 1, 1, 1]."""
    values = values.astype(np.float32) if values.dtype.kind == "f" else values
    return to_device(torch.from_numpy(values), images.device).view(-1, 1, 1, 1)


def warp(
    images: Tensor,
    source: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    mode: str = "bilinear",
) -> Tensor:
    """Take pixel (x, y), counted from the centre, from `source(x, y)`. The outside is black."""
    height, width = images.shape[2:]
    y = torch.arange(height, device=images.device)[:, None] - (height - 1) / 2
    x = torch.arange(width, device=images.device) - (width - 1) / 2
    x, y = source(x, y)
    grid = torch.stack(torch.broadcast_tensors(x * (2 / width), y * (2 / height)), dim=-1)
    return F.grid_sample(images, grid[:, 0], mode, align_corners=False)


def gray(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def turned(images: Tensor, degrees: Tensor, mode: str = "bilinear") -> Tensor:
    """Rotate each image by its own angle, about its centre."""
    angle = degrees.deg2rad()
    cos, sin = angle.cos(), angle.sin()
    return warp(images, lambda x, y: (cos * x - sin * y, sin * x + cos * y), mode)
