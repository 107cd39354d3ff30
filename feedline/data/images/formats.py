"""Which files count as images, and which library opens each.

Pillow opens most. rare.py, and the libraries that it needs, are imported when another is first met.
"""

import io

from PIL import Image

from feedline.data.images import png, rgb

MAX_PIXELS = 80_000_000
# Pillow only recognises these, or hands them to another program to draw.
NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
Image.init()
FORMATS = tuple(name for name in Image.ID if name not in NOT_DECODED)
COMMON = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
EXTENSIONS = (
    *COMMON,
    *(end for end, name in Image.EXTENSION.items() if name in FORMATS and end not in COMMON),
    *(".mpo", ".heic", ".heif", ".hif", ".jxl"),
)
BIG_TIFF = b"II+\0", b"MM\0+"
TIFF = b"II*\0", b"MM\0*", *BIG_TIFF
JPEG_XL = b"\xff\x0a", b"\0\0\0\x0cJXL "


def open_image(data: bytes, options: rgb.Options) -> Image.Image:
    """A Pillow image. For most files, its pixels are not yet decoded."""
    if data.startswith((*TIFF, *JPEG_XL)) or (options.max_value and png.has_16_bits(data)):
        from feedline.data.images.rare import open_rare

        return open_rare(data, options)
    return read_header(data)


def read_header(data: bytes) -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow raises many kinds
        from feedline.data.images.rare import second_try

        image = second_try(data, error)
    check_size(*image.size)
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")


def header_of(data: bytes) -> Image.Image:
    return open_image(data, rgb.Options(max_value=1) if data.startswith(TIFF) else rgb.Options())
