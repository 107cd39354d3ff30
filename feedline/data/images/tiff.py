"""The TIFF files that Pillow would garble, or refuse without the reason: tifffile reads those."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from feedline.data.images import rgb
from feedline.data.images.jpeg import ORIENTATION
from feedline.errors import needs

with needs("tifffile imagecodecs", "A TIFF of more than 8 bits, or of an unusual layout,"):
    # Without imagecodecs, tifffile would refuse a compressed file as if it were damaged.
    import imagecodecs  # noqa: F401
    import tifffile

WHITE_IS_ZERO, GRAY, RGB = 0, 1, 2  # values of the PhotometricInterpretation tag
PREMULTIPLIED, ALPHA = 1, 2  # and of ExtraSamples


def open_unusual(
    data: bytes, options: rgb.Options, check_size: Callable[[int, int], None]
) -> Image.Image | None:
    """The first page, or None if Pillow reads it rightly."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page: Any = file.pages[0]
        check_size(page.imagewidth, page.imagelength * page.imagedepth)
        bits, bands, kind = page.bitspersample, page.samplesperpixel, page.photometric
        unsigned, planar = page.sampleformat == 1, page.planarconfig == 2 and bands > 1
        if kind not in (WHITE_IS_ZERO, GRAY, RGB):  # a palette, CMYK and their like
            if planar and bits != 8:
                raise ValueError(f"it has planes of {bits} bits that are not gray or RGB")
            return None
        alpha = tuple(page.extrasamples)[-1:] in ((PREMULTIPLIED,), (ALPHA,))
        # With no background, a fourth band is dropped as alpha is.
        padded = (kind, bands) == (RGB, 4) and options.background is None
        if bands - alpha not in (1, 3) and not padded:
            raise ValueError(
                f"it has {bands} bands, and an image file may only be gray or RGB. Save each image "
                "as a [C, H, W] tensor with torch.save, and use data=tensors"
            )
        usual = (kind == RGB or bands == 1) and unsigned and not planar and not file.is_bigtiff
        if usual and (bits <= 8 or (bits == 16 and kind == RGB and not options.max_value)):
            return None
        if page.imagedepth > 1 or page.dtype is None or page.dtype.kind not in "buif":
            raise ValueError("it holds a volume, or values that are not real numbers")
        values = np.atleast_3d(np.moveaxis(page.asarray(), 0, -1) if planar else page.asarray())
        orientation = page.tags.valueof("Orientation", 1)

    if unsigned and bits not in (8, 16) and bits < 16:
        values, options = values.astype(np.uint16), options._replace(max_value=2**bits - 1)
    if kind == WHITE_IS_ZERO:
        if not unsigned or bands > 1:
            raise ValueError("its zero stands for white. Save it with black as zero")
        top = (bits > 8 and options.max_value) or 2**bits - 1
        values = (top - values.clip(max=top)).astype(values.dtype)
    image = rgb.from_array(values, options)
    if page.extrasamples[-1:] == (PREMULTIPLIED,):
        premultiplied = Image.frombytes(image.mode[:-1] + "a", image.size, image.tobytes())
        image = premultiplied.convert(image.mode)
    image.getexif()[ORIENTATION] = orientation
    return image
