"""Enlarges only a part of an image, where the whole would take too much memory."""

import numpy as np
import torch
from torch import Tensor

Pair = tuple[int, int]  # along the height, and along the width


def enlarged_part(image: Tensor, size: Pair, corner: Pair, out: Pair, mode: str) -> Tensor:
    """The `out` pixels from `corner` of what `resize` to a larger `size` would give."""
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
