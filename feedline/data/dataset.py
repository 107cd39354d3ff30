"""The stages of making a batch. Every loader is an arrangement of these, so all give the same one.

decode  ->  prepare  ->  make_on_cpu   crop each sample on the CPU, then stack
decode  ->  Decoded  ->  finish        crop the whole batch where its images are
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils.data import default_collate

from feedline.data import crops, plan, resize
from feedline.data.batch import Batch, Sample, Target
from feedline.data.decode import decode_image, jpeg_frame, read_header
from feedline.data.decoded import Decoded
from feedline.data.normalise import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Statistics,
    normalisation,
    usual_statistics,
)
from feedline.data.plan import Job
from feedline.data.sources import Source
from feedline.data.transfer import to_device
from feedline.errors import UserError

PART_BYTES = 256 << 20  # of full-size pixels at once, in each worker or thread
STAND_INS = 100  # how many other samples to try in place of a bad one


@dataclass
class Dataset:
    sources: dict[str, Source]  # by split
    crops: dict[str, crops.Crop]  # by split
    image_size: int | None  # None keeps the size of the images, which must then all be alike
    val_image_size: int | None = None  # if it differs
    interpolation: str = "bilinear"
    seed: int = 0
    skip_bad: bool = False
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    rgb_statistics: Statistics = IMAGENET_MEAN, IMAGENET_STD  # the default for those two
    max_side: int | None = None  # larger images are shrunk to this as they are decoded

    def __post_init__(self) -> None:
        """One sample shows what all must be like. Image files always decode to uint8 RGB."""
        self.example_name, data, self.example_target = next(self.survey())
        if self.image_size is None and isinstance(data, bytes):
            raise UserError("These images need a size to be cropped to. Set image_size.")
        image = data if isinstance(data, Tensor) else torch.empty(3, 0, 0, dtype=torch.uint8)
        image = resize.shrink(image, self.max_side)
        channels, height, width = image.shape
        self.dtype = image.dtype
        self.shape = (channels, self.image_size or height, self.image_size or width)  # in a batch
        side = self.val_image_size
        self.shapes = {"train": self.shape, "val": (channels, side, side) if side else self.shape}
        mean, std = usual_statistics(channels, self.dtype, self.rgb_statistics)
        self.mean = mean if self.mean is None else self.mean
        self.std = std if self.std is None else self.std
        self.affine = normalisation(channels, self.dtype, self.mean, self.std)
        self.kind = self.kind_of(image, self.example_target)

    @property
    def classes(self) -> list[str]:
        return self.sources["val"].classes

    def kind_of(self, image: Tensor, target: Target) -> str:
        """What must be the same for samples to share a batch, in words."""
        channels, height, width = image.shape
        size = "" if self.image_size else f" of {height} x {width}"
        goal = f"{len(target)} float target(s)" if isinstance(target, Tensor) else "a class"
        return f"a {channels}-channel {image.dtype} image{size} and {goal}"

    def read(self, split: str, index: int) -> Sample:
        """One sample, uncropped, on the CPU. Raises whatever its source or decoder does."""
        data, target = self.sources[split].read(index)
        if isinstance(data, bytes):
            image = decode_image(data, self.max_side)
        else:
            image = resize.shrink(data, self.max_side)
        if (kind := self.kind_of(image, target)) != self.kind:
            raise UserError(
                f"{self.sources[split].name(index)} has {kind}, but {self.example_name} has "
                f"{self.kind}.\nThey cannot share a batch. Save them alike or, if only their sizes "
                "differ, set image_size."
            )
        return Sample(image, target)

    def decode(self, split: str, index: int) -> Sample:
        """`read`, but a bad file is named or, with `skip_bad`, another sample stands in for it."""
        source, attempt = self.sources[split], index
        for tries in range(STAND_INS):
            try:
                sample = self.read(split, attempt)
                return sample._replace(skipped=source.name(index)) if tries else sample
            except (UserError, MemoryError):
                raise
            except Exception as error:  # decoders raise many kinds, and each means a bad file
                if not self.skip_bad:
                    raise UserError(
                        f"Cannot read {source.name(index)}: {error}\n"
                        "Mend or remove it, or pass data.on_error=skip. mode=check lists them all."
                    ) from error
            draw = plan.uniform(np.array([index]), 1, "stand-in", tries).item()
            attempt = int(draw * len(source))
        raise UserError(
            f"Cannot read {source.name(index)}, or any of {STAND_INS - 1} others tried in its "
            "place. Is data.root right, and its disk mounted?"
        )

    def decode_all(self, job: Job) -> Decoded:
        return Decoded.of({i: self.decode(job.split, i) for i in job.indices.tolist()})

    def views(self, job: Job, sizes: np.ndarray) -> np.ndarray:
        """Each sample's crop and flip, [N, 9], from its height and width, [N, 2]. See crops.py."""
        draws = plan.uniform(job.indices, crops.DRAWS, "crop", self.seed, job.epoch)
        return self.crops[job.split](sizes, draws, self.shapes[job.split][1:])

    def prepare(self, job: Job) -> Sample:
        """Decode, crop and normalise the one sample of `job`, on the CPU."""
        sample = self.decode(job.split, job.indices.item())
        (view,) = self.views(job, np.array([sample.image.shape[1:]]))
        out = self.shapes[job.split][1:]
        image = resize.crop_one(sample.image, view, out, self.affine, self.interpolation)
        return sample._replace(image=image)

    def make_on_cpu(self, job: Job) -> Batch:
        """A whole float batch: what a classic DataLoader worker makes."""
        with record_function("decode and crop"):
            samples = [self.prepare(one) for one in job.parts(1)]
        # In a worker, default_collate stacks straight into shared memory.
        images, targets = default_collate([sample[:2] for sample in samples])
        skipped = {row: sample.skipped for row, sample in enumerate(samples) if sample.skipped}
        return Batch(images, targets, skipped)

    def finish(self, job: Job, decoded: Decoded) -> Batch:
        """Crop and normalise a job's full-size images together, on the device that they are on."""
        with record_function("crop"):
            decoded, device = decoded.select(job.indices), decoded.blocks[0].device
            views = self.views(job, decoded.rows["size"])
            views[:, :2] -= decoded.rows["corner"]
            out, affine = self.shapes[job.split][1:], to_device(self.affine, device)
            images = resize.crop_many(decoded, views, out, affine, self.interpolation)
            targets = to_device(torch.from_numpy(decoded.rows["target"].copy()), device)
        rows = np.flatnonzero(np.isin(job.indices, list(decoded.skipped))).tolist()
        return Batch(images, targets, {row: decoded.skipped[job.indices[row]] for row in rows})

    def needed(self, job: Job, decoded: Decoded) -> Decoded:
        """Those parts of whole images that the job's crops will read."""
        held = replace(job, indices=decoded.rows["index"])
        return decoded.cut(self.views(held, decoded.rows["size"])[:, :4])

    def parts(self, job: Job, shrunk: bool = True) -> list[Job]:
        """The job itself, or for large photos, parts of it that can be held uncropped."""
        return job.parts(max(1, PART_BYTES // (self.decoded_bytes if shrunk else self.full_bytes)))

    def survey(self) -> Iterator[tuple[str, bytes | Tensor, Target]]:
        """A few samples from all over the data, undecoded, with their names."""
        source, faults = next(iter(self.sources.values())), []
        indices = np.unique(plan.uniform(np.arange(64), 1, "survey") * len(source) // 1)
        for index in map(int, indices):
            try:
                yield source.name(index), *source.read(index)
            except Exception as error:  # a bad file is reported when its batch comes,
                faults.append(f"{source.name(index)}: {error}")
        if len(faults) == len(indices):  # unless there seem to be no others
            raise UserError(f"None of {len(faults)} files tried can be read.\n{faults[0]}")

    @cached_property
    def has_jpegs(self) -> bool:
        return any(isinstance(data, bytes) and jpeg_frame(data) for _, data, _ in self.survey())

    @cached_property
    def surveyed_sizes(self) -> list[Sequence[int]]:
        sizes: list[Sequence[int]] = []
        for _, data, _ in self.survey():
            with suppress(Exception):
                sizes.append(read_header(data).size if isinstance(data, bytes) else data.shape[1:])
        return sizes or [(1, 1)]

    def mean_bytes(self, max_side: int | None) -> int:
        """An estimate of the mean size of a decoded image, if it is shrunk to `max_side`."""
        pixels = [math.prod(resize.shrunk_size(a, b, max_side)) for a, b in self.surveyed_sizes]
        return int(np.mean(pixels) * self.shape[0] * self.dtype.itemsize)

    @cached_property
    def decoded_bytes(self) -> int:
        return self.mean_bytes(self.max_side)

    @cached_property
    def full_bytes(self) -> int:
        return self.mean_bytes(None)
