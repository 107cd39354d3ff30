"""Tells ordinary JPEG files from everything else, by their headers.

nvJPEG decodes a list of files at once. One CMYK file fails the whole list, a progressive one takes
a slow path that holds up the rest, and a file that is cut short decodes with no complaint. So it
is given only the files that pass here.
"""

START, END = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME, SCAN, ADOBE = 0xC0, 0xDA, 0xEE
TABLES = {0xC4, 0xDB}  # Huffman and quantisation; nvJPEG does not notice if they are missing
# Each component's sampling factors: gray, 4:4:4, 4:2:2 and 4:2:0.
SAMPLINGS = {b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}


def ordinary_pixels(data: bytes) -> int:
    """The pixel count of a whole, baseline, gray or YCbCr JPEG; 0 for any other file."""
    if not data.startswith(START):
        return 0
    pixels, at, seen = 0, 2, set[int]()
    while at + 4 <= len(data) and data[at] == 0xFF:  # a segment: FF, marker, length, body
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == SCAN:
            # Compressed data never contains END. Phones append things after it.
            return pixels if seen >= TABLES and data.rfind(END, end) >= 0 else 0
        if marker == BASELINE_FRAME:
            body = data[at + 4 : end]  # precision, height, width, count, then 3 bytes a component
            if body[7::3] not in SAMPLINGS or body[6::3] == b"RGB":
                return 0
            pixels = int.from_bytes(body[1:3]) * int.from_bytes(body[3:5])
        elif marker == ADOBE and data[at + 15 : at + 16] != b"\x01":  # its colours are not YCbCr
            return 0
        seen.add(marker)
        at = end
    return 0
