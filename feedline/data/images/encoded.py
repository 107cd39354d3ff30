"""Files that have been read for a GPU to decode: a table, and the bytes that it points into."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feedline.data.images import MAX_PIXELS, jpeg, png
from feedline.data.images.decoded import Decoded, positions_in, row_type
from feedline.data.info import SourceInfo

BASELINE, PROGRESSIVE, PNG, OTHER = range(4)  # the kinds of file
COSTS = np.array([1, 5, 16, 16])  # the time that a pixel of each takes, roughly
PNG_CHANNELS = {b"\x08\0\0\0\0": 1, b"\x08\x02\0\0\0": 3}  # 8-bit gray and RGB, not interlaced


class Header(NamedTuple):
    """What a GPU's decoder must know of a file."""

    kind: int
    height: int
    width: int
    orientation: int = 1
    channels: int = 3  # in a PNG's stream


def for_gpu(data: Any, pngs: bool) -> tuple[bytes, Header] | None:
    """Return the bytes and the header that a GPU's decoder needs, or None for the CPU's files."""
    if not isinstance(data, bytes):
        return None
    if frame := jpeg.ordinary_frame(data):
        return data, Header(PROGRESSIVE if frame.progressive else BASELINE, *frame[:3])
    return deflated(data) if pngs else None


def deflated(data: bytes) -> tuple[bytes, Header] | None:
    """Return a plain, undamaged PNG's compressed pixels and its header, or else None.

    Damaged ones could crash the GPU, so every checksum must agree.
    """
    chunks, view = list(png.chunks(data)), memoryview(data)
    order = [name for name, _ in groupby(name for name, _, _ in chunks)]
    is_whole = order[:1] == [b"IHDR"] and order[-1] == b"IEND" and order.count(b"IDAT") == 1
    if not is_whole or b"tRNS" in order or data[24:29] not in PNG_CHANNELS:
        return None
    for _, at, end in chunks:
        if zlib.crc32(view[at + 4 : end - 4]).to_bytes(4) != data[end - 4 : end]:
            return None
    stream = b"".join(view[at + 8 : end - 4] for name, at, end in chunks if name == b"IDAT")
    width, height = int.from_bytes(data[16:20]), int.from_bytes(data[20:24])
    is_zlib = len(stream) > 6 and stream[0] & 0x8F == 8 and not stream[1] & 0x20
    if not (is_zlib and 0 < width * height <= MAX_PIXELS and png.is_plain(data)):
        return None
    return stream[2:], Header(PNG, height, width, channels=PNG_CHANNELS[data[24:29]])


def shares_of_kinds(info: SourceInfo) -> np.ndarray:
    """Estimate each kind's share of the files."""
    found = [for_gpu(sample.get("image"), pngs=True) for _, sample in info.samples()]
    kinds = [each[1].kind if each else OTHER for each in found]
    return np.bincount(kinds, minlength=len(COSTS)) / len(found)


def row_dtype(record: Any) -> np.dtype:
    """Return the type of a row of `Encoded`, for samples whose records are like this one."""
    fields = [(name, np.int64) for name in ("index", "block", "start", "length", *Header._fields)]
    return np.dtype([*fields, ("record", row_type(record)["record"])])


@dataclass
class Encoded:
    """Files that are read, and not yet decoded."""

    rows: np.ndarray  # one per file; see row_dtype
    blocks: list[Tensor]  # uint8

    @staticmethod
    def joined(pieces: Iterable["Encoded"]) -> "Encoded":
        tables, blocks = [], list[Tensor]()
        for piece in pieces:
            tables.append(piece.rows.copy())
            tables[-1]["block"] += len(blocks)
            blocks += piece.blocks
        return Encoded(np.concatenate(tables), blocks)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> "Encoded":
        return Encoded(self.rows[which], self.blocks)

    def of_kind(self, kind: int) -> "Encoded":
        return self[self.rows["kind"] == kind]

    def parts(self, size: int) -> list["Encoded"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def addresses(self) -> np.ndarray:
        """Return the address in memory of each file's first byte."""
        starts = np.array([block.data_ptr() for block in self.blocks])
        return starts[self.rows["block"]] + self.rows["start"]

    def room_on(self, device: torch.device) -> Decoded:
        """Allocate their images, for a decoder to fill: RGB, interleaved, end to end."""
        height, width = self.rows["height"], self.rows["width"]
        lengths, one = 3 * height * width, np.ones_like(width)
        rows = np.zeros(len(lengths), row_type(self.rows["record"][0]))
        rows["index"], rows["record"] = self.rows["index"], self.rows["record"]
        rows["cost"] = COSTS[self.rows["kind"]]
        rows["shape"] = np.column_stack([3 * one, height, width])
        rows["strides"] = np.column_stack([one, 3 * width, 3 * one])
        rows["size"], rows["offset"] = rows["shape"][:, 1:], lengths.cumsum() - lengths
        return Decoded(rows, [empty_block(int(lengths.sum()), device)])

    def with_masks(self, decoded: Decoded) -> Decoded:
        """Give each of these files' images the mask that follows its file, as one more channel."""
        if not decoded:
            return decoded
        files = self.rows[positions_in(self.rows["index"], decoded.rows["index"])]
        rows = decoded.rows.copy()
        channels, height, width = decoded.rows["shape"].T
        lengths = (channels + 1) * height * width
        rows["block"], rows["offset"] = 0, lengths.cumsum() - lengths
        rows["strides"] = np.column_stack([height * width, width, np.ones_like(width)])
        joined = Decoded(rows, [empty_block(int(lengths.sum()), decoded.blocks[0].device)])

        masks, places = Decoded(rows.copy(), self.blocks), Decoded(rows.copy(), joined.blocks)
        masks.rows["shape"][:, 0] = places.rows["shape"][:, 0] = 1
        masks.rows["block"], masks.rows["offset"] = files["block"], files["start"] + files["length"]
        places.rows["offset"] += channels * height * width
        # One call, since each would take the GIL from the training loop.
        sources = decoded.images() + masks.images()
        torch._foreach_copy_(joined.images() + places.images(), sources, non_blocking=True)
        joined.rows["shape"][:, 0] += 1
        return joined


def empty_block(least: int, device: torch.device) -> Tensor:
    """Allocate at least that many bytes, in one of a few sizes that the allocator can reuse."""
    step = 1 << max(least.bit_length() - 3, 0)
    return torch.empty((least // step + 1) * step, dtype=torch.uint8, device=device)
