"""One Triton kernel that crops, resizes, flips and normalises a batch of images of any sizes.

A Python loop would launch several kernels per image. Here the host writes one table, a row per
image, and each GPU program looks up its image there. It computes what `crops.crop_one` does.
With TRITON_INTERPRET=1 it runs on a CPU, which is how CI tests it.
"""

import threading

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from feedline.data.images.decoded import Decoded
from feedline.data.transfer import to_device

BLOCK = 512  # output pixels per GPU program
LAUNCH = threading.Lock()  # the first launch compiles, and several threads may get there at once


def fused_crop(
    decoded: Decoded, params: np.ndarray, out: tuple[int, int], affine: Tensor, mode: str
) -> Tensor:
    """Crop and normalise N uint8 or float32 images to float32 [N, C, *out], channels_last.

    The kernel sees only addresses, so PyTorch does not know that it reads the images: they must
    have been allocated on the current stream, or outlive its work.
    """
    (height, width), channels = out, affine.shape[1]
    rows = np.column_stack([decoded.addresses(), decoded.rows["strides"], params])
    table = to_device(torch.from_numpy(np.ascontiguousarray(rows)), affine.device)
    batch = torch.empty(len(decoded), height, width, channels, device=affine.device)
    with LAUNCH:
        crop_kernel[triton.cdiv(height * width, BLOCK), len(decoded)](
            table,
            affine,
            batch,
            HEIGHT=height,
            WIDTH=width,
            CHANNELS=channels,
            LANES=triton.next_power_of_2(channels),
            PIXEL=tl.uint8 if decoded.blocks[0].dtype == torch.uint8 else tl.float32,
            CUBIC=mode == "bicubic",
            BLOCK=BLOCK,
        )
    return batch.permute(0, 3, 1, 2)


@triton.jit
def footprint(
    position: tl.tensor, size: tl.tensor, new_size: tl.tensor, CUBIC: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Find the input pixels that each output pixel averages, along one axis.

    They lie under the filter. To antialias is to widen it by the factor of the reduction.
    """
    step = size.to(tl.float32) / new_size.to(tl.float32)
    widening = tl.maximum(step, 1.0)
    radius = widening * (2.0 if CUBIC else 1.0)
    centre = (position.to(tl.float32) + 0.5) * step - 0.5
    first = tl.maximum(tl.floor(centre - radius).to(tl.int32) + 1, 0)
    return centre, 1.0 / widening, first, tl.ceil(2 * radius).to(tl.int32)


@triton.jit
def weight(
    tap: tl.tensor, centre: tl.tensor, slope: tl.tensor, size: tl.tensor, CUBIC: tl.constexpr
) -> tl.tensor:
    """Return a tap's weight under a triangle, or under Pillow's cubic, which dips below zero."""
    d = tl.abs(tap.to(tl.float32) - centre) * slope
    if CUBIC:
        outer = tl.where(d < 2.0, 0.5 * (1.0 - d) * (2.0 - d) * (2.0 - d), 0.0)
        height = tl.where(d < 1.0, 1.0 + d * d * (1.5 * d - 2.5), outer)
    else:
        height = tl.maximum(1.0 - d, 0.0)
    return tl.where(tap < size, height, 0.0)


@triton.jit
def field(row: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(row + column).to(tl.int32)


@triton.jit
def crop_kernel(
    table: tl.tensor,
    affine: tl.tensor,
    batch: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,  # CHANNELS, rounded up to the power of two that Triton needs
    PIXEL: tl.constexpr,
    CUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Make BLOCK output pixels of one image in each program."""
    sample = tl.program_id(1).to(tl.int64)
    row = table + sample * 13
    image = tl.load(row).to(tl.pointer_type(PIXEL))
    stride_c, stride_y, stride_x = field(row, 1), field(row, 2), field(row, 3)
    left, top, width, height = field(row, 4), field(row, 5), field(row, 6), field(row, 7)
    new_width, new_height = field(row, 8), field(row, 9)
    x, y, flip = field(row, 10), field(row, 11), field(row, 12)

    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]  # [BLOCK, 1]
    channel = tl.arange(0, LANES)[None, :]  # [1, LANES]
    wanted = (pixel < HEIGHT * WIDTH) & (channel < CHANNELS)
    column = tl.where(flip == 1, WIDTH - 1 - pixel % WIDTH, pixel % WIDTH)
    centre_x, slope_x, first_x, taps_x = footprint(x + column, width, new_width, CUBIC)
    centre_y, slope_y, first_y, taps_y = footprint(y + pixel // WIDTH, height, new_height, CUBIC)

    total = tl.zeros((BLOCK, LANES), tl.float32)
    total_weight = tl.zeros((BLOCK, 1), tl.float32)
    for j in range(taps_y):
        weight_y = weight(first_y + j, centre_y, slope_y, height, CUBIC)
        line = channel * stride_c + (top + first_y + j) * stride_y
        for i in range(taps_x):
            both = weight_y * weight(first_x + i, centre_x, slope_x, width, CUBIC)
            address = image + (line + (left + first_x + i) * stride_x)
            total += both * tl.load(address, mask=wanted & (both != 0), other=0).to(tl.float32)
            total_weight += both

    at_x, at_y = x + column, y + pixel // WIDTH
    inside = (at_x >= 0) & (at_x < new_width) & (at_y >= 0) & (at_y < new_height)
    value = tl.where(inside, total / tl.maximum(total_weight, 1e-6), 0.0)
    if CUBIC and tl.uint8 == PIXEL:  # a cubic overshoots at an edge
        value = tl.minimum(tl.maximum(value, 0.0), 255.0)
    scale = tl.load(affine + channel, mask=channel < CHANNELS)
    shift = tl.load(affine + CHANNELS + channel, mask=channel < CHANNELS)
    result = value * scale + shift
    tl.store(batch + (sample * HEIGHT * WIDTH + pixel) * CHANNELS + channel, result, mask=wanted)
