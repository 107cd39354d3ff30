"""Converts whatever a file holds, at any depth and with any alpha, to 8-bit RGB."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from feedline.data.images.jpeg import ORIENTATION

WHITE = 255, 255, 255


class Options(NamedTuple):
    """The `data` keys that decide what an image file's pixels are."""

    max_side: int | None = None  # larger images are shrunk to this
    background: Sequence[int] | None = None  # shows through transparency. None drops the alpha
    max_value: float | None = None  # becomes white, in files of more than 8 bits


def to_rgb(image: Image.Image, options: Options) -> Image.Image:
    """Convert a Pillow image of any mode to 8-bit RGB, over `options.background`."""
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        values = np.asarray(image)
        image = from_array(values.astype(np.uint16) if is_16_bit(image) else values, options)
    if options.background is not None and image.has_transparency_data:
        image = image.convert("RGBA")
        ground = Image.new("RGB", image.size, tuple(options.background))
        ground.paste(image, mask=image)
        return ground
    image.info.pop("transparency", None)
    return image.convert("RGB")


def is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def from_array(
    values: np.ndarray, options: Options, header: Image.Image | None = None
) -> Image.Image:
    """Make an 8-bit image from [H, W] or [H, W, C], where a second or a fourth channel is alpha.

    It gets the EXIF orientation of `header`.
    """
    values = np.atleast_3d(values)
    if values.dtype != np.uint8:
        sixteen = values.dtype.kind == "u" and values.dtype.itemsize == 2
        if not (sixteen or options.max_value):
            raise ValueError(
                f"its {values.dtype} pixels have no fixed range. Set data.max_value to the value "
                "that stands for white"
            )
        if not values.min() >= 0:
            raise ValueError("it has negative or NaN values. Scale it, and use data=tensors")
        tops = np.full(values.shape[2], options.max_value or 65535, np.float32)
        if values.shape[2] in (2, 4):  # alpha has the whole range, whatever the colours use
            tops[-1] = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
        values = np.rint(values / (tops / 255)).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    with suppress(Exception):  # faulty metadata must not cost the picture
        image.getexif()[ORIENTATION] = header.getexif()[ORIENTATION] if header else 1
    return image
