"""Tells ordinary JPEG files from everything else, by their headers.

nvJPEG decodes a list of files at once. One CMYK file fails the whole list, a progressive one takes
a slow path that holds up the rest, and a file that is cut short decodes with no complaint. So
files are sorted here before it gets any.
"""

import re
from typing import NamedTuple

START, END = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME, PROGRESSIVE_FRAME, SCAN, METADATA, ADOBE = 0xC0, 0xC2, 0xDA, 0xE1, 0xEE
TABLES = {0xC4, 0xDB}  # Huffman and quantisation; nvJPEG does not notice if they are missing
# Each component's sampling factors: gray, 4:4:4, 4:2:2 and 4:2:0.
SAMPLINGS = {b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}
TURNED_BY_XMP = re.compile(rb'tiff:Orientation(="|>)[2-8]')  # which only Pillow reads


class Frame(NamedTuple):
    height: int
    width: int
    progressive: bool


def ordinary_frame(data: bytes) -> Frame | None:
    """What a whole, gray or YCbCr JPEG holds, if it is baseline or progressive. Otherwise None."""
    if not data.startswith(START):
        return None
    frame, at, seen = None, 2, set[int]()
    while at + 4 <= len(data) and data[at] == 0xFF:  # a segment: FF, marker, length, body
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == SCAN:
            # Compressed data never contains END. Phones append things after it.
            return frame if seen >= TABLES and data.rfind(END, end) >= 0 else None
        if marker in (BASELINE_FRAME, PROGRESSIVE_FRAME):
            body = data[at + 4 : end]  # precision, height, width, count, then 3 bytes a component
            if body[:1] != b"\x08" or body[7::3] not in SAMPLINGS or body[6::3] == b"RGB":
                return None
            height, width = int.from_bytes(body[1:3]), int.from_bytes(body[3:5])
            frame = Frame(height, width, marker == PROGRESSIVE_FRAME)
        elif marker == ADOBE and data[at + 15 : at + 16] != b"\x01":  # its colours are not YCbCr
            return None
        if marker == METADATA and TURNED_BY_XMP.search(data, at, end):
            return None
        seen.add(marker)
        at = end
    return None
