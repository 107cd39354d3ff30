"""Reads and crops masks: a class number for each pixel, which shares its image's geometry."""

from collections.abc import Sequence, Set
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from feedline.data.images import jpeg
from feedline.data.images.decode import upright
from feedline.data.images.formats import header_of, read_header

IGNORE = 255  # for pixels that have no label, and for padding
UNCLEAR = (
    "Save them alike, or say whether 255 is a second class with data.black_and_white=true or "
    "false. On a source or a Dataset of your own, that is the attribute black_and_white"
)


def read_mask(mask: Any, palette: Sequence[Sequence[int]] | None = None) -> np.ndarray:
    """Decode a mask to uint8 [H, W]. `palette` has each class's colour, for one in colours."""
    picture = read_header(mask) if isinstance(mask, bytes) else mask
    if isinstance(picture, Image):
        if picture.format == "JPEG":
            raise ValueError("its mask is a JPEG, which blurs the class numbers. Save it as a PNG")
        if palette:
            return from_colours(np.asarray(picture.convert("RGB")), palette)
        values = np.atleast_3d(np.asarray(picture))  # a palette PNG gives its indices
        values = values[..., : 3 if values.shape[2] > 2 else 1]  # without any alpha
        if (values != values[..., :1]).any():
            raise ValueError("its mask is in colours. List each class's colour in data.palette")
        values = values[..., 0]
    else:
        values = np.asarray(mask)
        values = values[0] if values.ndim == 3 and len(values) == 1 else values
    if values.ndim != 2 or (values.dtype.kind == "f" and (values % 1).any()):
        raise ValueError(
            f"its mask is {values.dtype} {list(values.shape)}, not whole numbers [H, W]"
        )
    if values.max() > IGNORE:
        raise ValueError(f"its mask has the value {values.max()}, and the limit is {IGNORE}")
    if values.dtype.kind in "if":
        values = np.where(values < 0, IGNORE, values.astype(np.int16))  # such as -1 and -100
    return values.astype(np.uint8)


def from_colours(pixels: np.ndarray, palette: Sequence[Sequence[int]]) -> np.ndarray:
    """Return each RGB pixel's position in the palette, and refuse any other colour."""
    codes, known = pixels @ [1 << 16, 1 << 8, 1], np.array(palette) @ [1 << 16, 1 << 8, 1]
    order = known.argsort()
    numbers = order[np.searchsorted(known, codes, sorter=order).clip(max=len(known) - 1)]
    if (strange := known[numbers] != codes).any():
        raise ValueError(
            f"its mask has the colour {pixels[strange][0].tolist()}, not in data.palette"
        )
    return numbers.astype(np.uint8)


def values_in(mask: np.ndarray) -> frozenset[int]:
    return frozenset(np.flatnonzero(np.bincount(mask.ravel())).tolist())


def is_black_and_white(values: Set[int]) -> bool:
    """Return whether masks hold only 0 and 255. Then 255 is a second class, and not IGNORE."""
    return IGNORE in values and values <= {0, IGNORE}


def class_numbers(stored: Any, classes: int, black_and_white: bool | None) -> np.ndarray:
    """Read a mask as uint8 [H, W], and refuse a value that is neither a class nor IGNORE.

    `classes` is 0 if their number is unknown, and `black_and_white` is None if that is.
    """
    mask = read_mask(stored)
    is_open = black_and_white is None and 1 not in mask  # which is the quicker test
    if is_open and is_black_and_white(values_in(mask)):
        raise ValueError(f"its mask has only 0 and 255, unlike the others. {UNCLEAR}")
    count = 1 if black_and_white else classes or IGNORE
    if (strange := (mask >= count) & (mask != IGNORE)).any():
        allowed = "0 and 255" if black_and_white else f"0 to {count - 1}, and 255 for none"
        raise ValueError(
            f"its mask has the value {mask[strange][0]}, but the classes are {allowed}"
        )
    return mask // IGNORE if black_and_white else mask


def aligned(mask: np.ndarray, stored: Any, size: Sequence[int]) -> Tensor:
    """Turn and shrink a mask as `stored`, its undecoded image, was to reach `size`."""
    height, width, orientation = geometry_of(stored)
    turned = torch.from_numpy(mask)[None]
    if mask.shape == (height, width):
        turned = upright(turned, orientation)
    elif orientation < 5 or mask.shape != (width, height):  # or it was drawn on the upright photo
        raise ValueError(
            f"its mask has {mask.shape[1]} x {mask.shape[0]} pixels, and it has {width} x {height}"
        )
    if turned.shape[1:] == tuple(size):
        return turned[0]
    rows, columns = (nearest(np.arange(new), old, new) for old, new in zip(turned.shape[1:], size))
    return turned[0, rows][:, columns]


def geometry_of(stored: Any) -> tuple[int, int, int]:
    """Return an undecoded image's height and width as it is stored, and its EXIF orientation."""
    if isinstance(stored, Tensor):
        return stored.shape[1], stored.shape[2], 1
    if isinstance(stored, bytes) and (frame := jpeg.ordinary_frame(stored)):
        return frame.height, frame.width, frame.orientation
    picture, orientation = header_of(stored) if isinstance(stored, bytes) else stored, 1
    with suppress(Exception):  # faulty metadata does not turn the image either
        orientation = jpeg.orientation_of(picture.getexif())
    return picture.height, picture.width, orientation


def nearest(places: np.ndarray, old: Any, new: Any) -> np.ndarray:
    """Return the old pixel under the centre of each new one, as in torchvision's NEAREST_EXACT."""
    return (2 * places + 1) * old // (2 * new)


def source_pixels(params: np.ndarray, out: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row [N, H] and the column [N, W] that each output pixel takes: -1 in a border."""
    left, top, width, height, new_width, new_height, x, y, flip = params.T[:, :, None]
    down, across = y + np.arange(out[0]), np.arange(out[1])
    across = x + np.where(flip, across[::-1], across)
    return (
        np.where((down >= 0) & (down < new_height), top + nearest(down, height, new_height), -1),
        np.where(
            (across >= 0) & (across < new_width), left + nearest(across, width, new_width), -1
        ),
    )


def crop_one(mask: Tensor, params: np.ndarray, out: Sequence[int]) -> Tensor:
    """Crop one [H, W] mask on the CPU, as crops.crop_one does its image. Return int64 [*out]."""
    (rows,), (columns,) = source_pixels(params[None], out)
    bordered = F.pad(mask, [0, 1, 0, 1], value=IGNORE)  # which is what the index -1 then finds
    return bordered[rows][:, columns].long()
