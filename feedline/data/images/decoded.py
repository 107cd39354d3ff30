"""Full-size images of many sizes, as a table and the blocks of memory that it points into.

A list of tensors would be simpler, but making and freeing a tensor for each image lowers the
loader's top speed by a fifth (see docs/cookbook/07_gpu_decode.md).
With a table, a batch is found, moved and cropped in a few calls, whatever its size.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function


def row_type(record: Any) -> np.dtype:
    """Return the type of a row of `Decoded`, for samples whose records are like this one."""
    kind = np.asarray(record)
    fields: list[Any] = [
        ("index", np.int64),  # of the sample, in its source
        ("size", np.int64, 2),  # the whole image's height and width
        ("corner", np.int64, 2),  # left and top of the part that is held: see `cut`
        ("shape", np.int64, 3),  # that part's [C, H, W]
        ("block", np.int64),
        ("offset", np.int64),  # in the block; like the strides, it counts values, not bytes
        ("strides", np.int64, 3),
        ("cost", np.float64),  # of decoding it, per byte: a cache keeps the costliest first
        ("record", kind.dtype, kind.shape),  # its other fields: see data/samples.py
    ]
    return np.dtype(fields, align=True)


def positions_in(indices: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return where each of the `wanted` is among `indices`."""
    order = np.argsort(indices)
    return order[np.searchsorted(indices, wanted, sorter=order)]


@dataclass
class Decoded:
    """Decoded samples that are not yet cropped."""

    rows: np.ndarray  # one per image; see row_type
    blocks: list[Tensor]  # all on one device, and without gaps
    skipped: dict[int, str] = field(default_factory=dict)  # the bad files' names, by sample index

    @staticmethod
    def of(samples: Mapping[int, tuple[Tensor, Any]]) -> "Decoded":
        """Make a table from each index's image and record. Each image is a block of its own."""
        if not samples:
            return Decoded(np.zeros(0, row_type(0)), [])
        images, records = zip(*samples.values())
        rows = np.zeros(len(samples), row_type(records[0]))
        rows["index"], rows["block"] = list(samples), range(len(samples))
        rows["shape"] = [image.shape for image in images]
        rows["size"] = rows["shape"][:, 1:]
        rows["strides"] = [image.stride() for image in images]
        rows["record"] = list(records)
        return Decoded(rows, list(images))

    @staticmethod
    def joined(pieces: Iterable["Decoded"]) -> "Decoded":
        return sum(pieces, Decoded.of({}))

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, other: "Decoded") -> "Decoded":
        if not self or not other:
            return self or other
        rows = np.concatenate([self.rows, other.rows])
        rows["block"][len(self) :] += len(self.blocks)
        return Decoded(rows, self.blocks + other.blocks, self.skipped | other.skipped)

    def __getitem__(self, which: np.ndarray) -> "Decoded":
        return replace(self, rows=self.rows[which])

    def select(self, indices: np.ndarray) -> "Decoded":
        """Return the samples with these indices, in this order."""
        return self[positions_in(self.rows["index"], indices)]

    def cut(self, boxes: np.ndarray) -> "Decoded":
        """Narrow whole images to a (left, top, width, height) each. Only the table changes.

        A random crop reads under half of its image, and the rest need not be copied anywhere.
        """
        rows = self.rows.copy()
        rows["corner"], rows["shape"][:, 1:] = boxes[:, :2], boxes[:, [3, 2]]
        rows["offset"] += (boxes[:, [1, 0]] * rows["strides"][:, 1:]).sum(axis=1)
        return replace(self, rows=rows)

    def lengths(self) -> np.ndarray:
        """Return each image's number of values."""
        return self.rows["shape"].prod(axis=1)

    def addresses(self) -> np.ndarray:
        """Return the address in memory of each image's first value."""
        starts = np.array([block.data_ptr() for block in self.blocks])
        return starts[self.rows["block"]] + self.rows["offset"] * self.blocks[0].element_size()

    def images(self) -> list[Tensor]:
        """Return each image as a [C, H, W] tensor that shares its block's memory."""
        images = []
        for row in self.rows:
            block = self.blocks[row["block"]]
            offset = block.storage_offset() + int(row["offset"])
            images.append(block.as_strided(row["shape"].tolist(), row["strides"].tolist(), offset))
        return images

    def arrays(self) -> list[np.ndarray]:
        """Return `images` on the host as NumPy views, which cost next to nothing to make."""
        flat = [block.as_strided((block.numel(),), (1,)).numpy() for block in self.blocks]
        kind = flat[0].dtype
        columns = self.rows["block"], self.rows["shape"]
        in_bytes = self.rows["offset"] * kind.itemsize, self.rows["strides"] * kind.itemsize
        rows = zip(*(column.tolist() for column in (*columns, *in_bytes)))
        return [np.ndarray(shape, kind, flat[block], *layout) for block, shape, *layout in rows]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Decoded":
        """Return the samples with `change` applied to each whole image."""
        changed = zip(map(change, self.images()), self.rows["record"])
        decoded = Decoded.of(dict(zip(self.rows["index"].tolist(), changed)))
        return replace(decoded, skipped=self.skipped)

    def packed_into(self, block: Tensor) -> "Decoded":
        """Copy the images end to end into `block`, which is on the same device."""
        lengths, rows = self.lengths(), self.rows.copy()
        rows["block"], rows["offset"] = 0, lengths.cumsum() - lengths
        packed = Decoded(rows, [block], self.skipped)
        if block.is_cuda:  # only whole images come here, and each is one run of memory
            runs = [image.as_strided((image.numel(),), (1,)) for image in self.images()]
            torch.cat(runs, out=block)
            return packed
        channels, height, width = rows["shape"].T
        planar = np.column_stack([height * width, width, np.ones_like(width)])
        interleaved = np.column_stack([np.ones_like(width), width * channels, channels])
        # Each image keeps its layout, so that a line of it is one memcpy.
        rows["strides"] = np.where(rows["strides"][:, :1] > 1, planar, interleaved)
        for new, old in zip(packed.arrays(), self.arrays()):
            np.copyto(new, old)
        return packed

    def new_block(self, **options: Any) -> Tensor:
        """Allocate room for all the images."""
        return self.blocks[0].new_empty(int(self.lengths().sum()), **options)

    def pin_memory(self) -> "Decoded":
        """Copy the blocks into pinned memory. A DataLoader with pin_memory=True calls this."""
        return replace(self, blocks=[block.pin_memory() for block in self.blocks])

    def to(self, device: torch.device) -> "Decoded":
        """Move the images in one copy, which the host does not wait for."""
        if not self or self.blocks[0].device == device:
            return self
        with record_function("upload"):
            ready = len(self.blocks) == 1 and self.blocks[0].is_pinned()
            pinned = self if ready else self.packed_into(self.new_block(pin_memory=True))
            return replace(pinned, blocks=[pinned.blocks[0].to(device, non_blocking=True)])
