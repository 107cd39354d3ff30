"""Covers a whole image with tiles of the model's size, and joins the model's outputs for them.

The validation crop gives only the scale. So under `Fit` one tile holds all of an image, under a
`CentreCrop` a few do, and under `OwnScale` as many as it takes. exports/standalone/preprocess.py
does the same without PyTorch.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from feedline import keys
from feedline.data import masks, samples
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.crops import Pair, Range, as_params, resize
from feedline.data.plan import Job

OVERLAP = 0.25  # of a tile's side, at least
BAND = 1 << 24  # the most outputs that are enlarged at once


@keys.checked
@dataclass(frozen=True)
class OwnScale:
    """A crop that takes a window of the image's own pixels. A smaller image gets black borders."""

    zoom: Range = (1.0, 1.0)
    flip: keys.Share = 0.0
    random: bool = False  # whether the window may lie anywhere, or is in the centre

    def __call__(self, sizes: np.ndarray, draws: np.ndarray, out: Pair) -> np.ndarray:
        zoom = np.exp(np.interp(draws[:, :1], (0, 1), np.log(self.zoom)))
        wanted = np.rint(np.divide(out, zoom)).clip(1)
        box = np.minimum(wanted, sizes)
        new = np.rint(box * out / wanted).clip(1)
        top, left = ((draws[:, 1:3] if self.random else 0.5) * (sizes - box + 1)).T
        y, x = -((out - new) // 2).T
        return as_params(left, top, *box.T[::-1], *new.T[::-1], x, y, draws[:, -1] < self.flip)


@dataclass(frozen=True)
class Tiles(Batch):
    """A batch of one image's tiles."""

    whole: Any = None  # the WholeImage that takes the outputs for them: training/whole_images.py


class Mosaic:
    """One validation image as tiles. It keeps the outputs for only one row of those at a time."""

    def __init__(self, dataset: Dataset, index: int) -> None:
        self.dataset, self.job = copy.copy(dataset), Job("val", 0, np.array([index]))
        self.dataset.crops = {"val": OwnScale()}
        ((_, stored),) = dataset.read_stored(self.job)
        self.sample, self.bad_file = dataset.decode("val", index, stored)
        image, self.mask = self.sample["image"], self.sample.get("mask")
        self.size = decoded = image.shape[1:]
        if dataset.max_side and not self.bad_file:
            self.undo_max_side(stored or samples.read(dataset.sources["val"], index))

        (crop,) = dataset.crop_params(self.job, np.array([decoded]))[0]
        height, width = np.rint(crop[[5, 4]] / crop[[3, 2]] * decoded).astype(int).tolist()
        if (height, width) != decoded:
            self.sample["image"] = resize(image, height, width, dataset.interpolation)
        if self.mask is not None:
            mask = self.sample["mask"].numpy()
            self.sample["mask"] = masks.aligned(mask, image, (height, width))
        _, tile_height, tile_width = dataset.shapes["val"]
        self.down, self.across = Axis(height, tile_height), Axis(width, tile_width)
        self.tiles = list(product(self.down.spans, self.across.spans))

        self.taken = self.given = 0  # tiles so far, and rows of the image's own size
        self.strip, self.top = torch.zeros(0), 0  # the summed outputs, from this row down

    def undo_max_side(self, stored: samples.Sample) -> None:
        """Take the image's size and its mask from the undecoded sample."""
        height, width, orientation = masks.geometry_of(stored["image"])
        self.size = (width, height) if orientation >= 5 else (height, width)
        if self.mask is not None:
            how = len(self.dataset.classes), self.dataset.black_and_white
            numbers = masks.class_numbers(stored["mask"], *how)
            self.mask = masks.aligned(numbers, stored["image"], self.size)

    def batches(self, batch_size: int) -> Iterator[tuple[Batch, Job]]:
        """Yield the tiles row by row, as a loader gives its batches to the augmentation."""
        images = self.sample.keys() & {"image", "mask"}
        for start in range(0, len(self.tiles), batch_size):
            parts = [
                self.sample | {name: self.sample[name][..., rows, columns] for name in images}
                for rows, columns in self.tiles[start : start + batch_size]
            ]
            job = self.job.rows([0] * len(parts))
            tiles = list(self.dataset.crop_each(job, parts))
            skipped = {0: self.bad_file} if self.bad_file else {}
            lists = self.dataset.pop_lists(tiles)
            yield Batch.of(default_collate(tiles) | lists, skipped), job

    def add(self, outputs: Tensor) -> Iterator[Tensor]:
        """Take the next tiles' outputs, and yield the rows that they complete: [1, C, rows, W]."""
        down, across = self.down, self.across
        if not self.taken:
            self.strip = outputs.new_zeros(outputs.shape[1], 0, across.length)
        for tile in outputs[:, :, down.inside, across.inside]:
            row, column = divmod(self.taken, len(across.spans))
            rows, columns = self.tiles[self.taken]
            self.taken += 1
            if column == 0:
                self.strip = F.pad(self.strip, [0, 0, 0, rows.stop - self.top - len(self.strip[0])])
            shares = down.share(rows).to(tile)[:, None] * across.share(columns).to(tile)
            self.strip[:, rows.start - self.top :, columns] += tile * shares
            if column == len(across.spans) - 1:
                final = down.spans[row + 1].start if down.spans[row + 1 :] else down.length
                yield from self.enlarged(final)
                self.strip, self.top = self.strip[:, final - 1 - self.top :], final - 1

    def enlarged(self, final: int) -> Iterator[Tensor]:
        """Yield, in bands, what a bilinear resize to the own size makes of rows before `final`."""
        (height, width), last = self.size, self.down.length - 1
        places = ((np.arange(height) + 0.5) * (last + 1) / height - 0.5).clip(0, last)
        ready = int(np.searchsorted(places, final - 1, side="right"))
        step = max(1, BAND // (len(self.strip) * max(width, self.across.length)))
        for start in range(self.given, ready, step):
            rows = torch.from_numpy(places[start:ready][:step] - self.top)
            above, below = self.strip[:, rows.floor().long()], self.strip[:, rows.ceil().long()]
            band = above.lerp_(below, rows.frac().to(below)[:, None])
            yield F.interpolate(band[None], (len(rows), width), mode="bilinear")
        self.given = ready


class Axis:
    """Where the tiles lie along one side of an image, and how their outputs are blended."""

    def __init__(self, length: int, tile: int) -> None:
        self.length, size = length, min(length, tile)
        self.inside = slice((tile - size) // 2, (tile - size) // 2 + size)  # of a tile's borders
        count = 1 + math.ceil((length - size) / (size * (1 - OVERLAP)))
        starts = np.rint(np.linspace(0, length - size, count)).astype(int).tolist()
        self.spans = [slice(start, start + size) for start in starts]
        # A tile counts least at its edges, where the model sees least around a pixel.
        rising = torch.arange(1.0, size + 1)
        self.weights, self.total = rising.minimum(rising.flip(0)), torch.zeros(length)
        for span in self.spans:
            self.total[span] += self.weights

    def share(self, span: slice) -> Tensor:
        """Return a tile's share of each pixel along its side."""
        return self.weights / self.total[span]
