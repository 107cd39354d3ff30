"""A different box in each image, as one mask."""

import numpy as np
import torch
from torch import Tensor

from feedline.data.transfer import to_device


def inside(boxes: np.ndarray, images: Tensor) -> Tensor:
    """bool [N, 1, H, W], from [4, N]: each box's left, top, right and bottom."""
    edges = to_device(torch.from_numpy(boxes.astype(np.int64)), images.device)
    left, top, right, bottom = edges[:, :, None, None, None]
    y = torch.arange(images.shape[2], device=images.device)[:, None]
    x = torch.arange(images.shape[3], device=images.device)
    return ((left <= x) & (x < right)) & ((top <= y) & (y < bottom))
