"""What a few samples, taken from all over a source, show about the rest."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from feedline.data import plan
from feedline.data.batch import Target
from feedline.data.images import png
from feedline.data.images.crops import shrunk_size
from feedline.data.images.decode import decode_image
from feedline.data.images.formats import TIFF, open_image
from feedline.data.images.rgb import Options
from feedline.data.samples import read
from feedline.data.sources import Source, for_each
from feedline.errors import UserError

SAMPLES = 64
Size = int | Sequence[int]  # a side, or a height and a width


class SourceInfo:
    def __init__(self, source: Source) -> None:
        """The first sample shows what all must be like. Image files always decode to uint8 RGB."""
        self.source = source
        index, data, self.target = next(self.samples())
        self.name = source.name(index)
        self.first = source.read(index)  # as the source gives it
        self.of_files = not isinstance(data, Tensor)
        image = data if isinstance(data, Tensor) else torch.empty(3, 1, 1, dtype=torch.uint8)
        self.dtype, self.shape = image.dtype, tuple(image.shape)

    def samples(self, whole: bool = False) -> Iterator[tuple[int, Any, Target]]:
        """Undecoded, with their indices. Only if `whole` does an image come with its mask."""
        source, faults = self.source, []
        indices = np.unique(plan.uniform(np.arange(SAMPLES), 1, "survey") * len(source) // 1)

        def attempt(index: int) -> Any:
            try:
                data, target = read(source, index)
                return index, data if whole else getattr(data, "image", data), target
            except UserError:
                raise
            except Exception as error:  # a bad file is reported when its batch comes,
                faults.append(f"{source.name(index)}: {error}")

        yield from filter(None, for_each(source, attempt, map(int, indices)))
        if len(faults) == len(indices):  # unless there seem to be no others
            raise UserError(f"None of {len(faults)} files tried can be read.\n{min(faults)}")

    def output_shape(self, image_size: Size | None, max_side: int | None) -> tuple[int, int, int]:
        """[C, H, W] in a batch. With no `image_size`, tensors keep the size that they have."""
        channels, height, width = self.shape
        if image_size:
            height, width = np.broadcast_to(image_size, 2).tolist()
            return channels, height, width
        if self.of_files:
            raise UserError("These images need a size to be cropped to. Set image_size.")
        return channels, *shrunk_size(height, width, max_side)

    @cached_property
    def sizes(self) -> list[Sequence[int]]:
        sizes: list[Sequence[int]] = []
        for _, data, _ in self.samples():
            with ignoring_bad_files():
                image = header_of(data) if isinstance(data, bytes) else data
                sizes.append(image.shape[1:] if isinstance(image, Tensor) else image.size)
        return sizes or [(1, 1)]

    @cached_property
    def is_random(self) -> bool:
        """Whether reading a sample again gives another image, as a random transform would."""
        with suppress(Exception):
            indices = np.unique(np.linspace(0, len(self.source) - 1, 16).astype(int)).tolist()
            return any(checksum(self.source, i) != checksum(self.source, i) for i in indices)
        return False

    def dark_share(self) -> float:
        """The share of 16-bit files, if all of those use at most a quarter of their range."""
        brightest, tried = [], list(islice(self.samples(), 16))
        for _, data, _ in tried:
            with ignoring_bad_files():
                if isinstance(data, bytes) and has_over_8_bits(data):
                    brightest.append(int(decode_image(data).max()))
        return len(brightest) / len(tried) * (max(brightest, default=0) <= 64)

    def mean_bytes(self, max_side: int | None) -> int:
        """An estimate of the mean size of a decoded image, if it is shrunk to `max_side`."""
        pixels = [math.prod(shrunk_size(a, b, max_side)) for a, b in self.sizes]
        return int(np.mean(pixels) * self.shape[0] * self.dtype.itemsize)


@contextmanager
def ignoring_bad_files() -> Iterator[None]:
    try:
        yield
    except UserError:  # such as a library that is missing, or a server that is down
        raise
    except Exception:  # a bad file is reported when its batch comes
        pass


def has_over_8_bits(data: bytes) -> bool:
    if data.startswith((*TIFF, b"P5")):  # max_value leaves 8-bit files alone
        return not torch.equal(decode_image(data), decode_image(data, Options(max_value=1)))
    return png.has_16_bits(data)


def header_of(data: bytes) -> Image:
    return open_image(data, Options(max_value=1) if data.startswith(TIFF) else Options())


def checksum(source: Source, index: int) -> tuple[int, int]:
    """Of a sample's image as it is stored; and its size in bytes."""
    data, target = read(source, index)
    data = getattr(data, "image", data)
    if isinstance(data, Tensor) and data.numel() == 1:  # a sample that has only other fields
        data = target
    content = data if isinstance(data, bytes) else np.asarray(data).tobytes()
    return zlib.crc32(content), len(content)
