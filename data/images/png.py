"""Picks out the PNG files that libpng decodes to the same pixels as Pillow."""

START = b"\x89PNG\r\n\x1a\n"
PIXELS = {b"IHDR", b"PLTE", b"IDAT", b"IEND"}
TEXT = {b"tEXt", b"zTXt", b"iTXt"}
MAY_TURN = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")  # keywords of a text


def bare(data: bytes) -> bytes | None:
    """The file without its metadata, about which libpng would print a warning for each image.

    None if it is cut short, has 16 bits, or may say that the image is to be turned.
    """
    if not data.startswith(START) or data[24:25] > b"\x08":
        return None
    chunks, at, view = [memoryview(START)], len(START), memoryview(data)
    while at + 12 <= len(data):  # a chunk: length, kind, body, checksum
        kind, end = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        if kind == b"eXIf" or (kind in TEXT and data.startswith(MAY_TURN, at + 8)):
            return None
        if kind in PIXELS:
            chunks.append(view[at:end])
        if kind == b"IEND":
            return b"".join(chunks)
        at = end
    return None
