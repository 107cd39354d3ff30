"""Decodes a file's bytes to an upright RGB image, on the CPU.

Pillow decides what the pixels are. torchcodec gives the same ones in less time, for the files that
it is trusted with here.
"""

import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feedline.data.images import jpeg, png
from feedline.data.images.crops import shrink, shrunk_size
from feedline.data.images.formats import Options, open_image, to_rgb
from feedline.logs import log

# libjpeg can decode at 1/2, 1/4 or 1/8 of the size, but that hardly filters. So it stops at this
# many times the size wanted, and leaves the rest to the filter that a GPU uses too.
DRAFT_MARGIN = 1.5
FLIPS = {2: [2], 3: [1, 2], 4: [1], 6: [2], 7: [1, 2], 8: [1]}  # axes, by EXIF orientation

warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)  # only read


@cache
def fast_decoders() -> ModuleType | None:
    """Import torchcodec's decoders, or warn once and return None if they do not load."""
    try:
        return import_module("torchcodec.decoders")
    except Exception as error:  # its libraries are built for one kind of torch
        log.warning(
            "torchcodec does not load with this torch, so Pillow decodes, on the CPU, which is "
            f"slower. Install the torchcodec that matches it. ({str(error).splitlines()[0]:.200})"
        )
        return None


def decode_image(data: bytes | Tensor | Image.Image, options: Options = Options()) -> Tensor:  # noqa: B008
    """Return a source's image as [C, H, W], upright, and no larger than `options.max_side`.

    A file or a Pillow image becomes uint8 RGB.
    """
    if isinstance(data, Tensor):
        return shrink(data, options.max_side)
    if isinstance(data, Image.Image):
        return with_pillow(data, options)
    frame = jpeg.ordinary_frame(data)
    header = None if frame else open_image(data, options)
    with suppress(RuntimeError):  # Pillow then forgives the fault, or names it
        if (image := with_torchcodec(data, frame or header, options)) is not None:
            return shrink(image, options.max_side)
    return with_pillow(header or open_image(data, options), options)


def with_torchcodec(
    data: bytes, header: jpeg.Frame | Image.Image | None, options: Options
) -> Tensor | None:
    """Decode a file with torchcodec, or return None if its pixels might differ from Pillow's."""
    if not (decoders := fast_decoders()) or header is None:
        return None
    if isinstance(header, jpeg.Frame):
        if options.max_side and max(header[:2]) >= 2 * DRAFT_MARGIN * options.max_side:
            return None  # only Pillow can decode it at a reduced size
        if header.orientation > 1:  # hide the tag, so that every loader goes by one reading of it
            data = data.replace(jpeg.EXIF, jpeg.EXIF.lower(), 1)
        return upright(decoders.decode_jpeg(as_tensor(data)), header.orientation)
    if options.background is not None and header.has_transparency_data:
        return None
    if header.format == "PNG" and png.is_plain(data) and (bare := png.without_metadata(data)):
        return decoders.decode_png(as_tensor(bare))
    plain = not header.info.keys() & {"exif", "xmp"}
    if header.format == "WEBP" and plain and not getattr(header, "is_animated", False):
        return decoders.decode_webp(as_tensor(data))
    return None


def upright(image: Tensor, orientation: int) -> Tensor:
    """Turn and mirror a [C, H, W] image as its EXIF orientation says."""
    if orientation >= 5:
        image = image.transpose(1, 2)
    return image.flip(FLIPS[orientation]) if orientation in FLIPS else image


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def with_pillow(image: Image.Image, options: Options) -> Tensor:
    """Decode an opened Pillow image to what `decode_image` returns."""
    width, height = size = shrunk_size(*image.size, options.max_side)
    reduced = int(DRAFT_MARGIN * width), int(DRAFT_MARGIN * height)
    draft = image.draft(None, reduced) if image.format in ("JPEG", "MPO") else None
    image.load()
    orientation = 1
    with suppress(Exception):  # faulty metadata must not cost the picture
        orientation = jpeg.orientation_of(image.getexif())
    image = to_rgb(image, options)
    if draft and image.size != size:  # the box leaves out the draft's padding
        image = image.resize(size, Image.Resampling.BILINEAR, box=draft[1])
    pixels = upright(torch.from_numpy(np.array(image)).permute(2, 0, 1), orientation)
    return shrink(pixels, options.max_side)
