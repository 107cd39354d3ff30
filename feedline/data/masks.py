"""Reads and crops masks: a class number for each pixel, which shares its image's geometry."""

from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from feedline.data.images import jpeg, png
from feedline.data.images.decode import upright
from feedline.data.images.formats import header_of, read_header

IGNORE = 255  # for pixels that have no label, and for padding
UNCLEAR = (
    "Save them alike, or add data.threshold=1 if all but 0 is foreground, or "
    "data.black_and_white=false if 255 is no label. On a Dataset or a source, that is an attribute"
)
SOFT = "For two classes, add data.threshold={}, the gray level from which a pixel is foreground"
IN_COLOURS = "its mask is in colours. List each class's colour in data.palette"

Geometry = tuple[int, int, int]  # an image's height and width as stored, and its EXIF orientation


class NeedsKey(ValueError):
    """A mask is healthy, but can be read only once a key says how."""


@dataclass(frozen=True)
class Coding:
    """How stored masks become class numbers. conf/data/masks.yaml explains the fields."""

    palette: tuple[Sequence[int], ...] = ()
    ignore_index: tuple[int, ...] = ()  # in order. With a palette, these are places in it
    threshold: int | None = None
    alpha: bool | None = None
    black_and_white: bool | None = None

    def values(self, stored: Any) -> np.ndarray:
        """Decode a mask to the whole numbers that it stores: uint8 or uint16 [H, W]."""
        picture = read_header(stored) if isinstance(stored, bytes) else stored
        values = self.pixels(picture) if isinstance(picture, Image) else np.asarray(picture)
        values = values[0] if values.ndim == 3 and len(values) == 1 else values
        if values.ndim != 2 or (values.dtype.kind == "f" and (values % 1).any()):
            raise ValueError(
                f"its mask is {values.dtype} {list(values.shape)}, not whole numbers [H, W]"
            )
        if values.dtype in (np.uint8, bool):
            return values.astype(np.uint8)
        if values.max() >= 1 << 16:
            raise ValueError(f"its mask has the value {values.max()}, which is no class number")
        return np.where(values < 0, IGNORE, values.astype(np.uint16))  # such as -1 and -100

    def pixels(self, picture: Image) -> np.ndarray:
        """Return each pixel's level, its index in the file's palette, or its place in ours."""
        if picture.format in ("JPEG", "MPO") and not self.threshold:
            raise NeedsKey(f"its mask is a JPEG, which blurs class numbers. {SOFT.format(128)}")
        if self.alpha:
            if not picture.has_transparency_data:
                raise ValueError("its mask has no alpha channel, and data.alpha is true")
            picture = picture.convert("RGBA").getchannel("A")
        elif self.alpha is None and has_shape_in_alpha(picture):
            raise NeedsKey(
                "its mask has a shape in its alpha channel. Add data.alpha=true to read that "
                "channel, or data.alpha=false to read the colours under it"
            )
        if self.palette:
            return from_colours(np.asarray(picture.convert("RGB")), self.palette)
        if picture.mode[0] in "LIF" or (is_indexed(picture) and not self.threshold):
            return np.atleast_3d(np.asarray(picture))[..., 0]
        if self.threshold:
            return np.asarray(picture.convert("RGBA").convert("L"))
        if picture.mode == "1":
            return np.asarray(picture)
        colours = np.asarray(picture.convert("RGBA"))[..., :3]
        if (colours != colours[..., :1]).any():
            raise NeedsKey(IN_COLOURS)
        return colours[..., 0]

    def numbers(self, values: np.ndarray, classes: int) -> np.ndarray:
        """Return the uint8 class numbers of `values`, and refuse one that has no meaning."""
        numbers = table_of(self, classes).take(values)
        if numbers.min() < 0:
            raise ValueError(self.not_a_class(sorted(values_in(values[numbers < 0])), classes))
        return numbers.astype(np.uint8)

    def not_a_class(self, strange: list[int], classes: int) -> str:
        """Return the message for a mask with the `strange` values."""
        last = np.flatnonzero(table_of(self, classes) == classes - 1)[0]
        allowed = "0 and 255" if self.black_and_white else f"0 to {last}"
        said = f"its mask has the value {strange[0]}, but the classes are {allowed}"
        if self.black_and_white or (classes == 2 and strange[1:]):
            return f"{said}. {SOFT.format(1 if strange == [1] else 128)}"
        if strange[1:] or self.ignore_index:
            return f"{said}. List all the values that mean no label in data.ignore_index"
        or_zero = ", or data.ignore_index=0 if the classes count from 1" * (strange == [classes])
        return f"{said}. Add data.ignore_index={strange[0]} if that means no label{or_zero}"


@cache
def table_of(coding: Coding, classes: int) -> np.ndarray:
    """Return the class number of every stored value: IGNORE for no label, and -1 for no meaning."""
    values = np.arange(1 << 16)
    if coding.threshold:
        table = np.where(values >= coding.threshold, 1, 0)
    elif coding.black_and_white:
        table = np.select([values == 0, values == 255], [0, 1], -1)
    else:  # The classes are the values that remain, in their order.
        table = values - np.searchsorted(coding.ignore_index, values)
        table[table >= classes] = -1
        table[IGNORE] = IGNORE
    table[list(coding.ignore_index)] = IGNORE
    return table.astype(np.int16)


def is_indexed(picture: Any) -> bool:
    """Return whether a mask stores indices into a palette. A GIF stores even gray levels so."""
    if not isinstance(picture, Image) or picture.mode not in ("P", "PA"):
        return False
    colours = np.reshape(picture.getpalette() or [], (-1, 3))
    return picture.format != "GIF" or bool((colours != colours[:, :1]).any())


def has_shape_in_alpha(picture: Image) -> bool:
    """Return whether transparency tells apart pixels that are otherwise alike."""
    if picture.mode not in ("RGBA", "LA", "P", "PA") or not picture.has_transparency_data:
        return False
    levels, alpha = map(np.asarray, picture.convert("RGBA").convert("LA").split())
    levels = np.asarray(picture) if picture.mode == "P" else levels
    clear, solid = levels[alpha == alpha.min()], levels[alpha == alpha.max()]
    return alpha.min() < alpha.max() and bool(values_in(clear) & values_in(solid))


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


def read_mask(stored: Any) -> np.ndarray:
    """Decode a mask only to see what it is like: uint8 [H, W], with no check of its values."""
    with suppress(NeedsKey):  # which is raised again, with the file's name, when its batch comes
        return Coding().values(stored).astype(np.uint8)
    return Coding(threshold=1, alpha=False).values(stored)


def values_in(mask: np.ndarray) -> frozenset[int]:
    return frozenset(np.flatnonzero(np.bincount(mask.ravel())).tolist())


def is_black_and_white(values: Set[int]) -> bool:
    """Return whether masks hold only 0 and 255. Then 255 is a second class, and not IGNORE."""
    return IGNORE in values and values <= {0, IGNORE}


def class_numbers(stored: Any, classes: int, black_and_white: bool | None) -> np.ndarray:
    """Read any source's mask as uint8 [H, W], and refuse a value that is no class and not IGNORE.

    `classes` is 0 if their number is unknown, and `black_and_white` is None if that is.
    """
    coding = Coding(black_and_white=black_and_white)
    values = coding.values(stored)
    is_open = black_and_white is None and 1 not in values  # which is the quicker test
    if is_open and is_black_and_white(values_in(values)):
        raise ValueError(f"its mask has only 0 and 255, unlike the others. {UNCLEAR}")
    if values.dtype == np.uint8 and not black_and_white and (values + 1).max() <= classes:
        return values  # They are class numbers already. 255 + 1 is 0 here.
    return coding.numbers(values, classes or IGNORE)


def turned(mask: np.ndarray, orientation: int) -> np.ndarray:
    """Turn and mirror a mask as an EXIF orientation says."""
    return upright(torch.from_numpy(mask)[None], orientation)[0].numpy()


def drawn_on(shape: Sequence[int], image: Geometry) -> str | None:
    """Return which form of a turned photo a mask's size fits: "stored", "upright" or "either"."""
    height, width, orientation = image
    if orientation == 1:
        return None
    if orientation < 5 or height == width:
        return "either"
    return {(height, width): "stored", (width, height): "upright"}.get((shape[0], shape[1]))


def aligned(mask: np.ndarray, stored: Any, size: Sequence[int]) -> Tensor:
    """Turn and shrink a mask as `stored`, its undecoded image, was to reach `size`."""
    height, width, orientation = geometry = geometry_of(stored)
    if mask.shape == (height, width):
        mask = turned(mask, orientation)
    elif drawn_on(mask.shape, geometry) != "upright":
        raise ValueError(
            f"its mask has {mask.shape[1]} x {mask.shape[0]} pixels, and it has {width} x {height}"
        )
    if mask.shape == tuple(size):
        return torch.from_numpy(mask)
    rows, columns = (nearest(np.arange(new), old, new) for old, new in zip(mask.shape, size))
    return torch.from_numpy(mask)[rows][:, columns]


def geometry_of(stored: Any) -> Geometry:
    """Return an undecoded image's height and width as it is stored, and its EXIF orientation."""
    if isinstance(stored, Tensor):
        return stored.shape[1], stored.shape[2], 1
    if isinstance(stored, bytes) and (frame := jpeg.ordinary_frame(stored)):
        return frame.height, frame.width, frame.orientation
    picture: Any = header_of(stored) if isinstance(stored, bytes) else stored
    if isinstance(stored, bytes) and picture.format == "PNG" and png.is_plain(stored):
        return picture.height, picture.width, 1  # Pillow would decode it all to look for a tag
    if (orientation := orientation_of(picture)) > 1 and picture.format == "TIFF":
        return picture.tag_v2[257], picture.tag_v2[256], orientation  # its `size` is upright
    return picture.height, picture.width, orientation


def orientation_of(picture: Image) -> int:
    with suppress(Exception):  # faulty metadata does not turn the image either
        return jpeg.orientation_of(picture.getexif())
    return 1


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
