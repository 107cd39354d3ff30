"""From a file's bytes to an upright RGB image, on the CPU.

Pillow decides what the pixels are. torchcodec gives the same ones in less time, for the files that
it is trusted with here.
"""

import io
import warnings
from contextlib import suppress

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor
from torchcodec.decoders import decode_jpeg, decode_png, decode_webp

from feedline.data.images import jpeg, png
from feedline.data.images.resize import shrink, shrunk_size

EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
MAX_PIXELS = 80_000_000
# libjpeg can decode at 1/2, 1/4 or 1/8 of the size, but that hardly filters. So it stops at this
# many times the size wanted, and leaves the rest to the filter that a GPU uses too.
DRAFT_MARGIN = 1.5
FLIPS = {2: [2], 3: [1, 2], 4: [1], 6: [2], 7: [1, 2], 8: [1]}  # axes, by EXIF orientation

warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)  # only read


def decode_image(data: bytes, max_side: int | None = None) -> Tensor:
    """uint8 [3, H, W], upright, without alpha, and with its longer side at most `max_side`."""
    with suppress(RuntimeError):  # Pillow then forgives the fault, or names it
        if (image := with_torchcodec(data, max_side)) is not None:
            return shrink(image, max_side)
    return shrink(with_pillow(read_header(data), max_side), max_side)


def with_torchcodec(data: bytes, max_side: int | None) -> Tensor | None:
    if frame := jpeg_frame(data):
        if max_side and max(frame.height, frame.width) >= 2 * DRAFT_MARGIN * max_side:
            return None  # only Pillow can decode it at a reduced size
        if frame.orientation > 1:  # hide the tag, so that every loader goes by one reading of it
            data = data.replace(jpeg.EXIF, jpeg.EXIF.lower(), 1)
        return upright(decode_jpeg(as_tensor(data)), frame.orientation)  # type: ignore[arg-type]
    header = read_header(data)
    if header.format == "PNG" and (bare := png.bare(data)):
        return decode_png(as_tensor(bare))
    plain = not header.info.keys() & {"exif", "xmp"}
    if header.format == "WEBP" and plain and not getattr(header, "is_animated", False):
        return decode_webp(as_tensor(data))
    return None


def upright(image: Tensor, orientation: int) -> Tensor:
    """[C, H, W], turned and mirrored as an EXIF orientation says."""
    if orientation >= 5:
        image = image.transpose(1, 2)
    return image.flip(FLIPS[orientation]) if orientation in FLIPS else image


def jpeg_frame(data: bytes) -> jpeg.Frame | None:
    """The frame of a JPEG that nvJPEG and torchcodec can be trusted with."""
    frame = jpeg.ordinary_frame(data)
    return frame if frame and 0 < frame.height * frame.width <= MAX_PIXELS else None


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def read_header(data: bytes) -> Image.Image:
    """A Pillow image whose pixels are not yet decoded."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError("it is not an image" if data else "it is empty") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"it has {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,}"
        )
    return image


def with_pillow(image: Image.Image, max_side: int | None) -> Tensor:
    width, height = size = shrunk_size(*image.size, max_side)
    draft = image.draft(None, (int(DRAFT_MARGIN * width), int(DRAFT_MARGIN * height)))
    image.load()
    orientation = 1
    with suppress(Exception):  # faulty metadata must not cost the picture
        orientation = jpeg.orientation_of(image.getexif())

    if image.mode.startswith("I;16"):  # convert() would clip it to white
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    image.info.pop("transparency", None)
    image = image.convert("RGB")
    if draft and image.size != size:  # only a JPEG has a draft. The box leaves out its padding
        image = image.resize(size, Image.Resampling.BILINEAR, box=draft[1])
    return upright(torch.from_numpy(np.array(image)).permute(2, 0, 1), orientation)
