"""Says which files count as images, opens each with the right library, and makes it 8-bit RGB.

Pillow opens most. It may open some wrongly or not at all: TIFF, JPEG XL, HEIC, 16-bit PNG, and
files with faulty metadata. The libraries for those are imported when such a file is first met.
"""

import io
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from feedline.data.images import MAX_PIXELS, jpeg, png
from feedline.errors import needs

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
HEIF_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
WHITE_IS_ZERO, GRAY, RGB = 0, 1, 2  # values of a TIFF's PhotometricInterpretation tag
PREMULTIPLIED, ALPHA = 1, 2  # and of its ExtraSamples
WHITE = 255, 255, 255


class Options(NamedTuple):
    """The `data` keys that decide what an image file's pixels are."""

    max_side: int | None = None  # larger images are shrunk to this
    background: Sequence[int] | None = None  # shows through transparency. None drops the alpha
    max_value: float | None = None  # becomes white, in files of more than 8 bits


def open_image(data: bytes, options: Options) -> Image.Image:
    """Open any image file as a Pillow image. For most, the pixels are not yet decoded."""
    may_be_unusual = data.startswith(TIFF) and not is_ordinary_tiff(data)
    if may_be_unusual and (image := open_unusual_tiff(data, options)):
        return image
    if data.startswith(JPEG_XL):
        return open_jpeg_xl(data, options)
    image = read_header(data)
    # Pillow keeps all 16 bits of a PNG only if it is gray and opaque.
    is_deep = options.max_value and png.has_16_bits(data)
    if is_deep and (not is_16_bit(image) or image.has_transparency_data):
        with needs("imagecodecs", "A 16-bit PNG with colour or transparency"):
            import imagecodecs

        return from_array(imagecodecs.png_decode(data), options, image)
    return image


def read_header(data: bytes) -> Image.Image:
    """Open a file with Pillow, which reads only its header. Refuse one that is too large."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow raises many kinds
        image = open_refused(data, error)
    check_size(*image.size)
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")


def header_of(data: bytes) -> Image.Image:
    """Open a file only to learn its size and its metadata."""
    return open_image(data, Options(max_value=1) if data.startswith(TIFF) else Options())


def open_refused(data: bytes, error: Exception) -> Image.Image:
    """Open what Pillow refused with `error`: a HEIC file, or one whose metadata is faulty."""
    if data[4:8] == b"ftyp" and data[8:12] in HEIF_BRANDS:
        with needs("pi-heif", "A HEIC file"):
            from pi_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(data))
    if bare := jpeg.without_metadata(data) or png.without_metadata(data):
        with suppress(Exception):
            image = Image.open(io.BytesIO(bare), formats=FORMATS)
            if data.startswith(jpeg.START):
                image.getexif()[jpeg.ORIENTATION] = jpeg.orientation_of_file(data)
            return image
    if isinstance(error, UnidentifiedImageError):
        raise ValueError("it is not an image, or its header is damaged" if data else "it is empty")
    raise error


def open_jpeg_xl(data: bytes, options: Options) -> Image.Image:
    with needs("imagecodecs", "A JPEG XL file"):
        import imagecodecs

    room: Any = mmap.mmap(-1, 3 * MAX_PIXELS)
    try:  # the library cannot read a header alone, but it stops at once if the room is too small
        pixels = imagecodecs.jpegxl_decode(data, index=0, out=room)
    except ValueError:
        raise ValueError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    check_size(pixels.shape[1], pixels.shape[0])
    return from_array(pixels, options)


def is_ordinary_tiff(data: bytes) -> bool:
    """Return whether Pillow can be trusted with a TIFF: up to 8 unsigned bits, in a usual layout.

    The file alone decides, so that its pixels never depend on which libraries are installed.
    """
    if data.startswith(BIG_TIFF):
        return False
    directory, file = TiffImagePlugin.ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
    file.seek(directory.next)
    directory.load(file)
    tags = directory.named()
    kind, bands = tags.get("PhotometricInterpretation", 0), tags.get("SamplesPerPixel", 1)
    has_alpha = tags.get("ExtraSamples") in ((PREMULTIPLIED,), (ALPHA,))
    usual_bands = {WHITE_IS_ZERO: 1, GRAY: 1, RGB: 3 + has_alpha}
    return (
        bands == usual_bands.get(kind, bands)
        and set(tags.get("BitsPerSample", [1])) <= {1, 2, 4, 8}
        and set(tags.get("SampleFormat", [1])) == {1}
        and (bands == 1 or tags.get("PlanarConfiguration", 1) == 1)
    )


def open_unusual_tiff(data: bytes, options: Options) -> Image.Image | None:
    """Decode a TIFF's first page with tifffile, or return None if Pillow reads it rightly."""
    with needs("tifffile imagecodecs", "A TIFF of more than 8 bits, or of an unusual layout,"):
        # Without imagecodecs, tifffile would refuse a compressed file as if it were damaged.
        import imagecodecs  # noqa: F401
        import tifffile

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
    image = from_array(values, options)
    if page.extrasamples[-1:] == (PREMULTIPLIED,):
        premultiplied = Image.frombytes(image.mode[:-1] + "a", image.size, image.tobytes())
        image = premultiplied.convert(image.mode)
    image.getexif()[jpeg.ORIENTATION] = orientation
    return image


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
        image.getexif()[jpeg.ORIENTATION] = header.getexif()[jpeg.ORIENTATION] if header else 1
    return image
