"""From a file's bytes to an upright RGB image, on the CPU."""

import io
import warnings

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torchcodec.decoders import decode_jpeg

from feedline.data import jpeg

EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
MAX_PIXELS = 80_000_000

warnings.filterwarnings("ignore", "The given buffer is not writable")  # decoders only read it
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we refuse those


def is_ordinary_jpeg(data: bytes) -> bool:
    return 0 < jpeg.ordinary_pixels(data) <= MAX_PIXELS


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


def decode_image(data: bytes) -> Tensor:
    """uint8 [3, H, W], with the EXIF orientation applied and any alpha channel dropped."""
    if is_ordinary_jpeg(data):  # the same pixels as Pillow's, in less time, without the GIL
        return decode_jpeg(torch.frombuffer(data, dtype=torch.uint8))  # type: ignore[return-value]
    image = read_header(data)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # convert() would clip it to white
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    image.info.pop("transparency", None)
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)
