"""Reads a PNG file's chunks: to see whether libpng gives Pillow's pixels, and to drop metadata."""

from collections.abc import Iterator

START = b"\x89PNG\r\n\x1a\n"
PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
TEXT = {b"tEXt", b"zTXt", b"iTXt"}
MAY_TURN = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")  # keywords of a text


def chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's kind, start and end. It is a length, a kind, a body and a checksum."""
    at, kind = len(START), b""
    while data.startswith(START) and at + 12 <= len(data) and kind != b"IEND":
        kind, end = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        yield kind, at, end
        at = end


def has_16_bits(data: bytes) -> bool:
    return data.startswith(START) and data[24:25] > b"\x08"


def is_plain(data: bytes) -> bool:
    """Return whether it has at most 8 bits, and no metadata that may turn the image."""
    return not has_16_bits(data) and not any(
        kind == b"eXIf" or (kind in TEXT and data.startswith(MAY_TURN, at + 8))
        for kind, at, _ in chunks(data)
    )


def without_metadata(data: bytes) -> bytes | None:
    """Return the file with only the chunks that decide its pixels, or None if it is cut short.

    libpng would print a warning for each faulty profile.
    """
    kept, kind, view = bytearray(START), b"", memoryview(data)
    for kind, at, end in chunks(data):
        if kind in PIXELS:
            kept += view[at:end]
    return bytes(kept) if kind == b"IEND" else None
