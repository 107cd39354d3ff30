"""JPEG files that have been read but not decoded: a table, and the bytes that it points into."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feedline.data.batch import Target
from feedline.data.images.decoded import Decoded, row_type


def file_type(target: Target) -> np.dtype:
    whole_numbers = "index", "start", "length", "height", "width", "orientation"
    fields = [(name, np.dtype(np.int64)) for name in whole_numbers]
    return np.dtype([*fields, ("progressive", bool), ("target", row_type(target)["target"])])


@dataclass
class Jpegs:
    rows: np.ndarray  # one per file; see file_type
    content: Tensor  # uint8, on the host

    def __getitem__(self, which: np.ndarray | slice) -> "Jpegs":
        return Jpegs(self.rows[which], self.content)

    def parts(self, size: int) -> list["Jpegs"]:
        return [self[start : start + size] for start in range(0, len(self.rows), size)]

    def copy(self, pin: bool) -> "Jpegs":
        """The same files, in memory of their own."""
        content = self.content[: (self.rows["start"] + self.rows["length"]).max(initial=0)]
        return Jpegs(self.rows, content.pin_memory() if pin else content.clone())

    def room_on(self, device: torch.device) -> Decoded:
        """Their images, with the pixels yet to be written: RGB, interleaved, end to end."""
        height, width = self.rows["height"], self.rows["width"]
        lengths, one = 3 * height * width, np.ones_like(width)
        rows = np.zeros(len(lengths), row_type(self.rows["target"][0]))
        rows["index"], rows["target"] = self.rows["index"], self.rows["target"]
        rows["shape"] = np.column_stack([3 * one, height, width])
        rows["strides"] = np.column_stack([one, 3 * width, 3 * one])
        rows["size"], rows["offset"] = rows["shape"][:, 1:], lengths.cumsum() - lengths
        # In a few sizes only, so that PyTorch's allocator can hand the same blocks out again.
        step = 1 << max(int(lengths.sum()).bit_length() - 3, 0)
        length = (int(lengths.sum()) // step + 1) * step
        return Decoded(rows, [torch.empty(length, dtype=torch.uint8, device=device)])
