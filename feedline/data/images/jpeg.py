"""Tells ordinary JPEG files from everything else, by their headers.

nvJPEG decodes a list of files at once. One CMYK file fails the whole list, a progressive one takes
a slow path that holds up the rest, and a file that is cut short decodes with no complaint. So
files are sorted here before it gets any.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from PIL import ExifTags, Image

from feedline.data.images import MAX_PIXELS

START, END, EXIF = b"\xff\xd8", b"\xff\xd9", b"Exif\0\0"
BASELINE_FRAME, PROGRESSIVE_FRAME, SCAN, METADATA, ADOBE = 0xC0, 0xC2, 0xDA, 0xE1, 0xEE
ORIENTATION = ExifTags.Base.Orientation
TABLES = {0xC4, 0xDB}  # Huffman and quantisation; nvJPEG does not notice if they are missing
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}  # of all kinds. A file has one
APPLICATIONS = set(range(0xE1, 0xF0)) - {ADOBE}  # the markers of metadata
# Each component's sampling factors: gray, 4:4:4, 4:2:2 and 4:2:0.
SAMPLINGS = {b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}
TURNED_BY_XMP = re.compile(rb'tiff:Orientation(="|>)[2-8]')  # left to Pillow, which knows how


class Frame(NamedTuple):
    """What a JPEG's header says of its image."""

    height: int
    width: int
    orientation: int  # EXIF's. 1 is upright
    progressive: bool  # or in several scans for another reason


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield each segment's marker, start and end, up to the first scan.

    A segment is FF, its marker, its length and its body.
    """
    at, marker = 2, 0
    while data.startswith(START) and at + 4 <= len(data) and data[at] == 0xFF and marker != SCAN:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        yield marker, at, end
        at = end


def ordinary_frame(data: bytes) -> Frame | None:
    """Return the frame of a whole, gray or YCbCr, baseline or progressive JPEG, or else None."""
    frame, exif, seen = b"", b"", set[int]()
    for marker, at, end in segments(data):
        if marker == SCAN:
            # Compressed data never contains END. Phones append things after it.
            if not (frame and seen >= TABLES and data.rfind(END, max(end, at + 5)) >= 0):
                return None
            height, width = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
            if not 0 < height * width <= MAX_PIXELS:
                return None
            in_scans = PROGRESSIVE_FRAME in seen or data[at + 4] != frame[5]
            return Frame(height, width, orientation_in(exif), in_scans)
        if marker in FRAMES:
            if frame or marker not in (BASELINE_FRAME, PROGRESSIVE_FRAME):
                return None
            frame = data[at + 4 : end]  # precision, height, width, count, then 3 bytes a component
            if frame[:1] != b"\x08" or frame[7::3] not in SAMPLINGS or frame[6::3] == b"RGB":
                return None
        elif marker == ADOBE and data[at + 15 : at + 16] != b"\x01":  # its colours are not YCbCr
            return None
        elif marker == METADATA and data.startswith(EXIF, at + 4):
            exif = exif or data[at + 4 : end]
        elif marker == METADATA and TURNED_BY_XMP.search(data, at, end):
            return None
        seen.add(marker)
    return None


def orientation_in(exif: bytes) -> int:
    """Return the orientation in an EXIF segment's body, or 1 if it has none."""
    if exif:
        with suppress(Exception):  # faulty metadata must not cost the picture
            (tags := Image.Exif()).load(exif)
            return orientation_of(tags)
    return 1


def orientation_of(tags: Image.Exif) -> int:
    """Return the orientation among EXIF tags, or 1 if they have no valid one."""
    value = tags.get(ORIENTATION, 1)
    return int(value) if value in range(1, 9) else 1


def without_metadata(data: bytes) -> bytes | None:
    """Return the file with only the segments that decide its pixels, or None if it has no scan."""
    kept = bytearray(START)
    for marker, at, end in segments(data):
        if marker == SCAN:
            return bytes(kept) + data[at:]
        if marker not in APPLICATIONS:
            kept += data[at:end]
    return None


def orientation_of_file(data: bytes) -> int:
    bodies = (data[at + 4 : end] for marker, at, end in segments(data) if marker == METADATA)
    return orientation_in(next((body for body in bodies if body.startswith(EXIF)), b""))
