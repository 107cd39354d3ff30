"""The stages of making a batch. Every loader is an arrangement of these, so all give the same one.

`make_on_cpu` decodes and crops each sample, and stacks them. uncropped.py has the stages for
loaders that crop on the device.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils.data import default_collate

from feedline.data import plan
from feedline.data.batch import Batch, Sample, Target
from feedline.data.images import crops
from feedline.data.images.decode import decode_image, fast_decoders, with_pillow
from feedline.data.images.normalise import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Statistics,
    check_scale,
    normalisation,
    usual_statistics,
)
from feedline.data.images.rgb import WHITE, Options
from feedline.data.info import Size, SourceInfo, ignoring_bad_files
from feedline.data.plan import Job
from feedline.data.samples import is_plain_pair, read
from feedline.data.sources import Source, for_each
from feedline.errors import UserError

STAND_INS = 100  # how many other samples to try in place of a bad one
READ_BYTES = 256 << 20  # the most pixels whose files are read at once, on slow storage


@dataclass
class Dataset:
    sources: dict[str, Source]  # by split
    crops: dict[str, crops.Crop]  # by split
    image_size: Size | None  # None keeps the size of the images, which must then all be alike
    val_image_size: Size | None = None  # if it differs
    interpolation: str = "bilinear"
    seed: int = 0
    on_error: str = "raise"  # or "skip"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    rgb_statistics: Statistics = IMAGENET_MEAN, IMAGENET_STD  # the default for those two
    max_side: int | None = None  # larger images are shrunk to this as they are decoded
    background: Sequence[int] | None = WHITE  # these two are explained in images/levels.py
    max_value: float | None = None
    transform: Any = None  # the user's own: see transform.py
    target_scale: tuple[list[float], list[float]] | None = None  # float targets' mean and deviation
    strict_scale: bool = True  # refuse a mean or std that seems to be in levels of 255
    scoring: bool = False  # whether agreement with Pillow counts for more than speed

    def __post_init__(self) -> None:
        self.options = Options(self.max_side, self.background, self.max_value)
        fast_decoders()  # now, and not in each worker
        self.info = info = SourceInfo(next(iter(self.sources.values())))
        self.dtype, self.example_target = info.dtype, info.target
        self.shape = info.output_shape(self.image_size, self.max_side)  # [C, H, W], in a batch
        self.full_bytes = info.mean_bytes(None)  # of a decoded image, before any `max_side`
        val_shape = info.output_shape(self.val_image_size or self.image_size, self.max_side)
        self.shapes = {"train": self.shape, "val": val_shape}
        example = Sample(torch.empty(self.shape, dtype=self.dtype, device="meta"), info.target)
        self.kind = Dataset.kind_of_sample(self, example)
        mean, std = usual_statistics(self.shape[0], self.dtype, self.rgb_statistics)
        self.mean = mean if self.mean is None else self.mean
        self.std = std if self.std is None else self.std
        self.affine = normalisation(self.shape[0], self.dtype, self.mean, self.std)
        if self.strict_scale:
            check_scale(self.dtype, self.mean, self.std)

    @property
    def classes(self) -> list[str]:
        return self.info.source.classes

    @property
    def output_bytes(self) -> int:
        """The size of a cropped float32 image."""
        return 4 * max(map(math.prod, self.shapes.values()))

    @cached_property
    def decoded_bytes(self) -> int:
        """The mean size of a decoded image, roughly."""
        return self.info.mean_bytes(self.max_side)

    @property
    def total_bytes(self) -> int:
        """The size of all the decoded images, roughly."""
        return self.decoded_bytes * sum(map(len, self.sources.values()))

    def kind_of_sample(self, sample: Sample) -> str:
        """What must be the same for samples to share a batch, in words."""
        (channels, height, width), dtype = sample.image.shape, sample.image.dtype
        size = "" if self.image_size else f" of {height} x {width}"
        return f"a {channels}-channel {dtype} image{size} and {self.describe_target(sample.target)}"

    def describe_target(self, target: Target) -> str:
        return f"{len(target)} float target(s)" if isinstance(target, Tensor) else "a class"

    def pixels_of(self, content: Any) -> Tensor:
        if isinstance(content, Tensor):
            return crops.shrink(content, self.max_side)
        decoder = decode_image if isinstance(content, bytes) else with_pillow
        return decoder(content, self.options)

    def read_all(self, job: Job) -> Iterator[tuple[int, Any]]:
        """Each index, with its undecoded sample or None. `decode` deals with a bad file."""
        source = self.sources[job.split]

        def attempt(index: int) -> tuple[int, Any]:
            with ignoring_bad_files():
                return index, read(source, index)
            return index, None

        return for_each(source, attempt, job.indices.tolist(), READ_BYTES // self.full_bytes)

    def read(self, split: str, index: int, stored: Any = None) -> Sample:
        """One sample, uncropped, on the CPU. Raises whatever its source or decoder does."""
        content, target = stored or read(self.sources[split], index)
        sample = Sample(self.pixels_of(content), target)
        if (kind := self.kind_of_sample(sample)) != self.kind:
            raise UserError(
                f"{self.sources[split].name(index)} has {kind}, but {self.info.name} has "
                f"{self.kind}.\nThey cannot share a batch. Save them alike or, if only their sizes "
                "differ, set image_size. data.fields=[] leaves out a file's further fields."
            )
        return sample

    def decode(self, split: str, index: int, stored: Any = None) -> Sample:
        """`read`, but a bad file is named or, with on_error=skip, replaced by another sample."""
        source, attempt = self.sources[split], index
        for tries in range(STAND_INS):
            try:
                sample = self.read(split, attempt, None if tries else stored)
                return sample._replace(skipped=source.name(index)) if tries else sample
            except (UserError, MemoryError):
                raise
            except Exception as error:  # decoders raise many kinds, and each means a bad file
                if self.on_error != "skip":
                    raise UserError(
                        f"Cannot read {source.name(index)}: {error}\n"
                        "Mend it, or pass data.on_error=skip. mode=check lists them all."
                    ) from error
            draw = plan.uniform(np.array([index]), 1, "stand-in", tries).item()
            attempt = int(draw * len(source))
        raise UserError(
            f"Cannot read {source.name(index)}, or any of {STAND_INS - 1} others tried in its "
            "place. Is data.root right, and its disk mounted?"
        )

    def sample_of(self, job: Job, index: int, stored: Any = None) -> Sample:
        """`decode`, and then any transform. `stored` is the sample, if it has been read already."""
        sample = self.decode(job.split, index, stored)
        if self.transform is None or job.split != "train":
            return sample
        from feedline.data.transform import transformed

        seed = plan.random_bits(np.array([index]), "transform", self.seed, job.epoch).item()
        return sample._replace(image=transformed(self.transform, sample.image, seed))

    def views(self, job: Job, sizes: np.ndarray) -> np.ndarray:
        """Each sample's crop and flip, [N, 9], from its height and width, [N, 2]. See crops.py."""
        draws = plan.uniform(job.indices, crops.DRAWS, "crop", self.seed, job.epoch)
        return self.crops[job.split](sizes, draws, self.shapes[job.split][1:])

    def view_tables(self, job: Job, sizes: np.ndarray) -> list[np.ndarray]:
        return [self.views(job, sizes)]

    def prepare(self, job: Job) -> Iterator[Sample]:
        """Read, decode, crop and normalise each of its samples, on the CPU."""
        out = self.shapes[job.split][1:]
        for one, (index, stored) in zip(job.parts(1), self.read_all(job)):
            sample = self.sample_of(job, index, stored)
            (view,) = self.views(one, np.array([sample.image.shape[1:]]))
            image = crops.crop_one(sample.image, view, out, self.affine, self.interpolation)
            yield sample._replace(image=image)

    def make_on_cpu(self, job: Job) -> Batch:
        """A whole float batch: what a classic DataLoader worker makes."""
        with record_function("decode and crop"):
            samples = list(self.prepare(job))
        # In a worker, default_collate stacks straight into shared memory.
        images, targets = default_collate([sample[:2] for sample in samples])
        skipped = {row: sample.skipped for row, sample in enumerate(samples) if sample.skipped}
        return Batch(images, targets, skipped)


def open_dataset(sources: dict[str, Source], *args: Any, views: Any = None, **keys: Any) -> Dataset:
    """Named fields, masks and several views have a data set of their own."""
    if not views and is_plain_pair(SourceInfo(next(iter(sources.values()))).first):
        return Dataset(sources, *args, **keys)
    from feedline.data.fields.dataset import FieldDataset

    return FieldDataset(sources, *args, **keys, view_keys=views)  # type: ignore[misc]
