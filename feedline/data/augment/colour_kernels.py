"""Triton kernels for colour.py's stages, on RGB images. That file has the readable form of each.

There, every operation reads and writes the whole batch, and a random order needs sixteen of them.
Here a pixel stays in registers through all of its sample's operations.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from feedline.data.transfer import to_device

BLOCK = 1024  # pixels, or values, per GPU program


def recolour(
    images: Tensor, amounts: np.ndarray, order: np.ndarray, scale: Tensor, shift: Tensor
) -> Tensor:
    """Apply each sample's colour operations, in its own order.

    `order` [N, 4] numbers the operations, or is -1 for none. `amounts` has their strengths.
    """
    images = images.contiguous(memory_format=torch.channels_last)
    count, pixels = len(images), images.shape[2] * images.shape[3]
    table = to_device(torch.from_numpy(np.hstack([order, amounts])).float(), images.device)
    grid, result = (triton.cdiv(pixels, BLOCK), count), torch.empty_like(images)
    sums = images.new_zeros(count, grid[0])
    given = images, result, table, scale.contiguous(), shift.contiguous()
    # Contrast needs the image's mean as it is at that point, so a first pass goes only that far.
    if (order == 1).any():
        jitter_kernel[grid](*given, sums, PIXELS=pixels, BLOCK=BLOCK, TO_CONTRAST=True)
    jitter_kernel[grid](*given, sums.sum(dim=1), PIXELS=pixels, BLOCK=BLOCK, TO_CONTRAST=False)
    return result


def blur(images: Tensor, weights: np.ndarray) -> Tensor:
    """Blur each image with its row of `weights`, [N, taps]. A lone 1 in the middle does nothing."""
    images = images.contiguous(memory_format=torch.channels_last)
    count, channels, height, width = images.shape
    table = to_device(torch.from_numpy(weights).float(), images.device)
    values = channels * height * width
    for stride, length in (channels * width, height), (channels, width):
        result = torch.empty_like(images)
        blur_kernel[triton.cdiv(values, BLOCK), count](
            images, result, table, values, stride, length, weights.shape[1] // 2, BLOCK
        )
        images = result
    return images


@triton.jit
def unit(value: tl.tensor) -> tl.tensor:
    """Clamp to the range from 0 to 1."""
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def on_circle(sixths: tl.tensor, top: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Return one channel's value at that hue, which is counted in sixths of the colour circle."""
    place = sixths - 6 * tl.floor(sixths / 6)
    return top - span * unit(tl.minimum(place, 4 - place))


@triton.jit
def jitter_kernel(
    images: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    sums: tl.tensor,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    TO_CONTRAST: tl.constexpr,
) -> None:
    """Jitter BLOCK pixels of one image in each program. Operations are numbered as in Jitter."""
    sample = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wanted, at = pixel < PIXELS, (sample * PIXELS + pixel) * 3
    red = unit((tl.load(images + at, wanted) - tl.load(shift)) / (255 * tl.load(scale)))
    green = unit(
        (tl.load(images + at + 1, wanted) - tl.load(shift + 1)) / (255 * tl.load(scale + 1))
    )
    blue = unit(
        (tl.load(images + at + 2, wanted) - tl.load(shift + 2)) / (255 * tl.load(scale + 2))
    )

    total = 0.0
    for turn in tl.static_range(4):
        operation, amount = (
            tl.load(table + sample * 8 + turn),
            tl.load(table + sample * 8 + 4 + turn),
        )
        gray = 0.299 * red + 0.587 * green + 0.114 * blue
        if operation == 3:
            top = tl.maximum(red, tl.maximum(green, blue))
            span = top - tl.minimum(red, tl.minimum(green, blue))
            from_green = tl.where(top == green, blue - red + 2 * span, red - green + 4 * span)
            sixths = tl.where(top == red, green - blue, from_green) / tl.maximum(span, 1e-9)
            sixths += 6 * amount
            red = on_circle(sixths + 5, top, span)
            green = on_circle(sixths + 3, top, span)
            blue = on_circle(sixths + 1, top, span)
        elif operation >= 0:  # the other three move away from black, from the mean, or from gray
            mean = 0.0
            if TO_CONTRAST:
                total = tl.where(operation == 1, tl.sum(tl.where(wanted, gray, 0.0)), total)
            else:
                mean = tl.load(sums + sample) / PIXELS
            dull = tl.where(operation == 2, gray, tl.where(operation == 1, mean, 0.0))
            red = unit(dull + amount * (red - dull))
            green = unit(dull + amount * (green - dull))
            blue = unit(dull + amount * (blue - dull))

    if TO_CONTRAST:
        tl.store(sums + sample * tl.num_programs(0) + tl.program_id(0), total)
    else:
        tl.store(result + at, red * 255 * tl.load(scale) + tl.load(shift), wanted)
        tl.store(result + at + 1, green * 255 * tl.load(scale + 1) + tl.load(shift + 1), wanted)
        tl.store(result + at + 2, blue * 255 * tl.load(scale + 2) + tl.load(shift + 2), wanted)


@triton.jit
def blur_kernel(
    images: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,
    VALUES: tl.constexpr,  # in an image
    STRIDE: tl.constexpr,  # these two describe the axis to blur along
    LENGTH: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(1).to(tl.int64)
    value = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wanted, place, image = value < VALUES, value // STRIDE % LENGTH, images + sample * VALUES
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(2 * RADIUS + 1):
        weight = tl.load(table + sample * (2 * RADIUS + 1) + tap)
        if weight > 0:
            mirrored = LENGTH - 1 - tl.abs(LENGTH - 1 - tl.abs(place + tap - RADIUS))
            total += weight * tl.load(image + value + (mirrored - place) * STRIDE, wanted, 0.0)
    tl.store(result + sample * VALUES + value, total, wanted)
