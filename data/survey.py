"""What a few samples, taken from all over a source, show about the rest."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feedline.data import plan
from feedline.data.batch import Target
from feedline.data.images.decode import jpeg_frame, read_header
from feedline.data.images.resize import shrunk_size
from feedline.data.sources import Source
from feedline.errors import UserError

SAMPLES = 64


class Survey:
    def __init__(self, source: Source) -> None:
        """The first sample shows what all must be like. Image files always decode to uint8 RGB."""
        self.source = source
        self.name, data, self.target = next(self.samples())
        self.of_files = not isinstance(data, Tensor)
        image = data if isinstance(data, Tensor) else torch.empty(3, 1, 1, dtype=torch.uint8)
        self.dtype, self.shape = image.dtype, tuple(image.shape)

    def samples(self) -> Iterator[tuple[str, bytes | Tensor, Target]]:
        """Undecoded, with their names."""
        source, faults = self.source, []
        indices = np.unique(plan.uniform(np.arange(SAMPLES), 1, "survey") * len(source) // 1)
        for index in map(int, indices):
            try:
                yield source.name(index), *source.read(index)
            except Exception as error:  # a bad file is reported when its batch comes,
                faults.append(f"{source.name(index)}: {error}")
        if len(faults) == len(indices):  # unless there seem to be no others
            raise UserError(f"None of {len(faults)} files tried can be read.\n{faults[0]}")

    def output_shape(self, image_size: int | None, max_side: int | None) -> tuple[int, int, int]:
        """[C, H, W] in a batch. With no `image_size`, tensors keep the size that they have."""
        channels, height, width = self.shape
        if image_size:
            return channels, image_size, image_size
        if self.of_files:
            raise UserError("These images need a size to be cropped to. Set image_size.")
        return channels, *shrunk_size(height, width, max_side)

    @cached_property
    def has_jpegs(self) -> bool:
        return any(isinstance(data, bytes) and jpeg_frame(data) for _, data, _ in self.samples())

    @cached_property
    def sizes(self) -> list[Sequence[int]]:
        sizes: list[Sequence[int]] = []
        for _, data, _ in self.samples():
            with suppress(Exception):
                sizes.append(read_header(data).size if isinstance(data, bytes) else data.shape[1:])
        return sizes or [(1, 1)]

    def mean_bytes(self, max_side: int | None) -> int:
        """An estimate of the mean size of a decoded image, if it is shrunk to `max_side`."""
        pixels = [math.prod(shrunk_size(a, b, max_side)) for a, b in self.sizes]
        return int(np.mean(pixels) * self.shape[0] * self.dtype.itemsize)
