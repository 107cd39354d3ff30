"""Applies views (see crops.py) to pixels, and normalises them."""

from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.images.decoded import Decoded

HAS_TRITON = find_spec("triton") is not None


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


def shrink_all(decoded: Decoded, max_side: int | None) -> Decoded:
    """`shrink` for each image. What decoding it cost is then spread over fewer bytes."""
    if not max_side or not decoded or decoded.rows["size"].max() <= max_side:
        return decoded
    small = decoded.map(lambda image: shrink(image, max_side))
    small.rows["cost"] = decoded.rows["cost"] * decoded.lengths() / small.lengths()
    return small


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
        from feedline.data.images.kernel import fused_crop

        return fused_crop(decoded, views, out, affine, mode)
    return torch.stack(
        [crop_one(*pair, out, affine, mode) for pair in zip(decoded.images(), views)]
    )
