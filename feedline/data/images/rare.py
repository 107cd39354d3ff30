"""What Pillow alone may open wrongly: TIFF, JPEG XL, HEIC, deep PNG, and faulty metadata."""

import io
import mmap
from contextlib import suppress
from typing import Any

from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from feedline.data.images import jpeg, png, rgb
from feedline.data.images.formats import (
    BIG_TIFF,
    FORMATS,
    JPEG_XL,
    MAX_PIXELS,
    TIFF,
    check_size,
    read_header,
)
from feedline.errors import needs

APPLICATIONS = set(range(0xE1, 0xF0)) - {jpeg.ADOBE}  # the markers of metadata
HEIF_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"


def open_rare(data: bytes, options: rgb.Options) -> Image.Image:
    if data.startswith(TIFF) and not is_ordinary_tiff(data):
        from feedline.data.images import tiff

        if image := tiff.open_unusual(data, options, check_size):
            return image
    if data.startswith(JPEG_XL):
        return open_jpeg_xl(data, options)
    image = read_header(data)
    # Pillow keeps all 16 bits of a PNG only if it is gray and opaque.
    if options.max_value and png.has_16_bits(data) and not is_opaque_gray(image):
        with needs("imagecodecs", "A 16-bit PNG with colour or transparency"):
            import imagecodecs

        return rgb.from_array(imagecodecs.png_decode(data), options, image)
    return image


def is_opaque_gray(image: Image.Image) -> bool:
    return rgb.is_16_bit(image) and not image.has_transparency_data


def is_ordinary_tiff(data: bytes) -> bool:
    """Whether Pillow can be trusted with it: up to 8 unsigned bits, in a usual layout.

    The file alone decides, so that its pixels never depend on which libraries are installed.
    """
    if data.startswith(BIG_TIFF):
        return False
    directory, file = TiffImagePlugin.ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
    file.seek(directory.next)
    directory.load(file)
    tags = directory.named()
    kind, bands = tags.get("PhotometricInterpretation", 0), tags.get("SamplesPerPixel", 1)
    has_alpha = tags.get("ExtraSamples") in ((1,), (2,))  # premultiplied, or not
    usual_bands = {0: 1, 1: 1, 2: 3 + has_alpha}  # for the two kinds of gray, and for RGB
    return (
        bands == usual_bands.get(kind, bands)
        and set(tags.get("BitsPerSample", [1])) <= {1, 2, 4, 8}
        and set(tags.get("SampleFormat", [1])) == {1}
        and (bands == 1 or tags.get("PlanarConfiguration", 1) == 1)
    )


def second_try(data: bytes, error: Exception) -> Image.Image:
    """For a HEIC file, and for one whose metadata is faulty, which must not cost the picture."""
    if data[4:8] == b"ftyp" and data[8:12] in HEIF_BRANDS:
        with needs("pi-heif", "A HEIC file"):
            from pi_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(data))
    if bare := bare_jpeg(data) or png.without_metadata(data):
        with suppress(Exception):
            image = Image.open(io.BytesIO(bare), formats=FORMATS)
            if data.startswith(jpeg.START):
                image.getexif()[jpeg.ORIENTATION] = orientation_of_file(data)
            return image
    if isinstance(error, UnidentifiedImageError):
        raise ValueError("it is not an image, or its header is damaged" if data else "it is empty")
    raise error


def open_jpeg_xl(data: bytes, options: rgb.Options) -> Image.Image:
    with needs("imagecodecs", "A JPEG XL file"):
        import imagecodecs

    room: Any = mmap.mmap(-1, 3 * MAX_PIXELS)
    try:  # the library cannot read a header alone, but it stops at once if the room is too small
        pixels = imagecodecs.jpegxl_decode(data, index=0, out=room)
    except ValueError:
        raise ValueError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    check_size(pixels.shape[1], pixels.shape[0])
    return rgb.from_array(pixels, options)


def bare_jpeg(data: bytes) -> bytes | None:
    """The file with only the segments that decide its pixels."""
    kept = bytearray(jpeg.START)
    for marker, at, end in jpeg.segments(data):
        if marker == jpeg.SCAN:
            return bytes(kept) + data[at:]
        if marker not in APPLICATIONS:
            kept += data[at:end]
    return None


def orientation_of_file(data: bytes) -> int:
    bodies = (
        data[at + 4 : end] for marker, at, end in jpeg.segments(data) if marker == jpeg.METADATA
    )
    return jpeg.orientation_in(next((body for body in bodies if body.startswith(jpeg.EXIF)), b""))
