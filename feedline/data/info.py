"""What a few samples, taken from all over a source, show about the rest."""

import math
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.data import masks, plan
from feedline.data.fields import POINTS, Fields
from feedline.data.images import png
from feedline.data.images.crops import shrunk_size
from feedline.data.images.decode import decode_image
from feedline.data.images.formats import TIFF, Options, header_of
from feedline.data.samples import (
    Sample,
    has_image,
    has_mask,
    ignoring_bad_files,
    image_of,
    read,
    record_of,
)
from feedline.data.sources import Source, for_each
from feedline.errors import UserError

SAMPLES = 64
Size = int | Sequence[int]  # a side, or a height and a width


class SourceInfo:
    """What a source's samples are like. Image files always decode to uint8 RGB."""

    def __init__(self, source: Source) -> None:
        self.source = source
        surveyed = self.samples()
        index, first = next(surveyed)
        self.first: Sample = first | {name: "" for name in source.unasked if name not in first}
        self.name, self.sizes = source.name(index), list[Sequence[int]]()  # two sides, in any order
        self.dense_fields: list[str] = []  # of the image's own size, which no crop follows
        outlines = [self.outline(each) for _, each in chain([(index, self.first)], surveyed)]
        self.fields = Fields(source, outlines, has_image(self.first))
        lists = self.fields.lists
        self.record = record_of(self.first | dict.fromkeys(lists), lists)
        entries = [each.get(name) for each in outlines for name in lists]
        self.list_bytes = sum(map(size_of, entries)) // len(outlines)  # of a sample, on average
        self.of_dicts = isinstance(source.read(index), Mapping)  # or else it gives pairs
        image = image_of(self.first)
        self.of_files = not isinstance(image, Tensor)
        if self.of_files:
            image = torch.empty(3, 1, 1, dtype=torch.uint8)
        self.dtype, self.shape = image.dtype, tuple(image.shape)

    def outline(self, sample: Sample) -> Sample:
        """Note a sample's size. Return its other fields, with arrays that take no memory."""
        outline = {name: value for name, value in sample.items() if name != "image"}
        arrays = {name: each for name, each in outline.items() if isinstance(each, np.ndarray)}
        with ignoring_bad_files():
            image = image_of(sample)
            image = header_of(image) if isinstance(image, bytes) else image
            self.sizes.append(size := image.shape[1:] if isinstance(image, Tensor) else image.size)
            for name in arrays.keys() - {"mask", *POINTS} if has_image(sample) else ():
                self.dense_fields += [name] * (sorted(arrays[name].shape[-2:]) == sorted(size))
        blanks = {k: np.broadcast_to(np.zeros((), v.dtype), v.shape) for k, v in arrays.items()}
        return outline | blanks

    def samples(self) -> Iterator[tuple[int, Sample]]:
        """Yield some undecoded samples from all over the source, with their indices."""
        source, faults = self.source, []
        indices = np.unique(plan.uniform(np.arange(SAMPLES), 1, "survey") * len(source) // 1)

        def attempt(index: int) -> Any:
            try:
                return index, read(source, index)
            except UserError:
                raise
            except Exception as error:  # a bad file is reported when its batch comes,
                faults.append(f"{source.name(index)}: {error}")

        yield from filter(None, for_each(source, attempt, map(int, indices)))
        if len(faults) == len(indices):  # unless there seem to be no others
            raise UserError(f"None of {len(faults)} files tried can be read.\n{min(faults)}")

    def images(self) -> Iterator[Any]:
        """Yield the undecoded images of `samples`."""
        return (image_of(sample) for _, sample in self.samples())

    def example_target(self) -> Any:
        """Return the first sample's target: an int for a class, or else a tensor, or None."""
        if (target := self.first.get("target")) is not None:
            is_class = target.ndim == 0 and target.dtype.kind in "biu"
            return int(target) if is_class else torch.tensor(target)
        if has_mask(self.first) and not self.of_dicts:  # a pair's mask is its target
            return torch.from_numpy(masks.read_mask(self.first["mask"]))
        return None

    def has_black_and_white_masks(self) -> bool | None:
        """Return whether 255 is a class, or None if neither the source nor some masks tell."""
        if self.source.black_and_white is not None:
            return self.source.black_and_white
        if len(self.source.classes) > 2:
            return False
        values = set[int]()
        for _, sample in self.samples():
            with suppress(Exception):  # a bad file is reported when its batch comes
                values |= masks.values_in(masks.read_mask(sample["mask"]))
        if not self.source.classes and values - {0, 1, masks.IGNORE}:  # those are more than two
            return False
        return masks.is_black_and_white(values) or None

    def output_shape(self, image_size: Size | None, max_side: int | None) -> tuple[int, int, int]:
        """Return an image's [C, H, W] in a batch. With no `image_size`, tensors keep their size."""
        channels, height, width = self.shape
        if image_size:
            height, width = np.broadcast_to(image_size, 2).tolist()
            return channels, height, width
        if self.of_files:
            raise UserError("These images need a size to be cropped to. Set image_size.")
        return channels, *shrunk_size(height, width, max_side)

    @cached_property
    def is_random(self) -> bool:
        """Whether reading a sample again gives another, as a random transform would."""
        return bool(varying_fields(self.source, same_seed=False))

    def dark_share(self) -> float:
        """Return the share of 16-bit files if all use at most a quarter of their range, or 0."""
        brightest, tried = [], list(islice(self.images(), 16))
        for data in tried:
            with ignoring_bad_files():
                if isinstance(data, bytes) and has_over_8_bits(data):
                    brightest.append(int(decode_image(data).max()))
        return len(brightest) / len(tried) * (max(brightest, default=0) <= 64)

    def mean_bytes(self, max_side: int | None) -> int:
        """Estimate the mean size of a decoded image, if it is shrunk to `max_side`."""
        pixels = [math.prod(shrunk_size(a, b, max_side)) for a, b in self.sizes or [(1, 1)]]
        return int(np.mean(pixels) * self.shape[0] * self.dtype.itemsize)


def size_of(entry: Any) -> int:
    """Estimate the bytes that an entry of a list takes when it is pickled."""
    return entry.nbytes + 200 if isinstance(entry, np.ndarray) else len(pickle.dumps(entry))


def has_over_8_bits(data: bytes) -> bool:
    if data.startswith((*TIFF, b"P5")):  # max_value leaves 8-bit files alone
        return not torch.equal(decode_image(data), decode_image(data, Options(max_value=1)))
    return png.has_16_bits(data)


def checksums(source: Source, index: int, seed: int = 0) -> tuple[dict[str, int], int]:
    """Return the CRC-32 of each field of a sample as it is stored, and its image's length."""
    sample = read(source, index, seed)
    image = image_of(sample)
    if isinstance(image, Tensor) and image.numel() == 1:  # a sample that has only other fields
        image = record_of(sample)
    contents = {name: as_bytes(value) for name, value in (sample | {"image": image}).items()}
    return {name: zlib.crc32(each) for name, each in contents.items()}, len(contents["image"])


def as_bytes(value: Any) -> bytes:
    if isinstance(value, str | dict | list | tuple):  # text, as `read` leaves it
        return ascii(value).encode()
    return value if isinstance(value, bytes) else np.asarray(value).tobytes()


def varying_fields(source: Source, same_seed: bool) -> set[str]:
    """Name the fields that differ between two reads of a sample."""
    varying = set[str]()
    for index in source.spread():
        with suppress(Exception):  # a bad file is reported when its batch comes
            one, _ = checksums(source, index, 2 * index)
            other, _ = checksums(source, index, 2 * index + (not same_seed))
            varying |= {name for name, _ in one.items() ^ other.items()}
    return varying
