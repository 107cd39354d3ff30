"""The stages of making a batch. Every loader is an arrangement of these, so all give the same one.

`make_on_cpu` decodes and crops each sample, and stacks them. uncropped.py has the stages for
loaders that crop on the device.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function
from torch.utils.data import default_collate

from feedline.data import masks, plan, samples
from feedline.data.batch import Batch, PerSample
from feedline.data.fields import DECLARE
from feedline.data.fingerprint import digest_of
from feedline.data.images import crops
from feedline.data.images.decode import decode_image, fast_decoders
from feedline.data.images.formats import WHITE, Options
from feedline.data.images.normalise import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Statistics,
    check_scale,
    normalisation,
    usual_statistics,
)
from feedline.data.info import Size, SourceInfo
from feedline.data.plan import Job
from feedline.data.samples import Sample
from feedline.data.sources import Source, for_each
from feedline.data.sources.splits import as_splits
from feedline.data.views import View, make_views, sizes_by_epoch, transformed
from feedline.errors import UserError

FALLBACKS = 100  # how many samples to try, in all, in place of a bad one
READ_BYTES = 256 << 20  # the most pixels whose files are read at once, on slow storage
CROP_BYTES = 2 << 20  # of decoded pixels whose crop parameters are drawn in one call


@dataclass
class Dataset:
    """The sources of a run, and the settings that turn their samples into batches."""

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
    background: Sequence[int] | None = WHITE  # these two are explained in images/formats.py
    max_value: float | None = None
    transform: Any = None  # augment.transform
    target_scale: tuple[list[float], list[float]] | None = None  # float targets' mean and deviation
    strict_scale: bool = True  # refuse a mean or std that seems to be in levels of 255
    scoring: bool = False  # whether agreement with Pillow counts for more than speed
    views: Any = None  # augment.views
    size_schedule: Any = None  # image_size_schedule
    preprocessed: bool = False  # whether a frozen network changes every image, in validation too
    dependencies: dict[str, str] = field(default_factory=dict)  # digests: see `depends_on`

    def __post_init__(self) -> None:
        self.sources = as_splits(self.sources, training="train" in self.sources)
        self.options = Options(self.max_side, self.background, self.max_value)
        fast_decoders()  # now, and not in each worker
        for source in self.sources.values():
            source.needs_seeding  # noqa: B018 (likewise, since it is cached)

        # The first sample shows what all must be like.
        self.info = info = SourceInfo(next(iter(self.sources.values())))
        self.names, self.of_dicts, self.dtype = list(info.first), info.of_dicts, info.dtype
        self.has_image, self.has_mask = samples.has_image(info.first), samples.has_mask(info.first)
        self.example_target = info.example_target()
        self.full_bytes = info.mean_bytes(None)  # of a decoded image, before any `max_side`
        self.shape = info.output_shape(self.image_size, self.max_side)  # [C, H, W], in a batch
        val_shape = info.output_shape(self.val_image_size or self.image_size, self.max_side)
        self.shapes = {"train": self.shape, "val": val_shape}
        self.kind = self.kind_of(self.shape, self.dtype, info.record)
        self.fields, self.dense_fields = info.fields, info.dense_fields
        self.black_and_white = self.has_mask and info.has_black_and_white_masks()

        mean, std = usual_statistics(self.shape[0], self.dtype, self.rgb_statistics)
        self.mean = mean if self.mean is None else self.mean
        self.std = std if self.std is None else self.std
        self.affine = normalisation(self.shape[0], self.dtype, self.mean, self.std)
        if self.strict_scale:
            check_scale(self.dtype, self.mean, self.std)

        if (self.views or self.size_schedule) and not self.has_image:
            key = "augment.views" if self.views else "image_size_schedule"
            raise UserError(f"{key} needs an image to crop, and these samples have none.")
        if self.transform is not None and (
            self.has_mask or self.fields.points or not self.has_image
        ):
            raise UserError(
                "augment.transform takes only an image, so it would leave a mask, boxes or "
                "keypoints behind, and cannot change other fields. Do that work in the source, "
                "or leave it out."
            )
        self.sizes = sizes_by_epoch(self.size_schedule or [])
        self.views_by_size = {  # empty unless `views` asks for some
            size: make_views(self.views, self.crops["train"], size or self.shape[1:])
            for size in ([None, *self.sizes.values()] if self.views else [])
        }
        self.train_views = self.views_by_size.get(None, [])

    def depends_on(self, key: str, content: str | Path | nn.Module | Source) -> None:
        """Record a file, a network or a source that the run reads, under the key that names it.

        A command that continues or uses its checkpoint is refused here, if it has another.
        """
        digest = digest_of(content)
        if self.dependencies.setdefault(key, digest) != digest:
            raise UserError(
                f"{key} has changed: its content is not what this run was trained with.\n"
                f"Put the original back, or give {key} the path of a copy. To train with the new "
                "one, choose another run_dir."
            )

    def make_on_cpu(self, job: Job) -> Batch:
        """Make a whole float batch, as a classic DataLoader worker does."""
        cropped, skipped = self.prepare(job)
        lists = self.pop_lists(cropped)
        # In a worker, default_collate stacks straight into shared memory.
        return Batch.of(default_collate(cropped) | lists, skipped)

    def pop_lists(self, prepared: list[Sample]) -> dict[str, PerSample]:
        """Take the fields that cannot be stacked, such as text, out of the samples."""
        return {name: PerSample(each.pop(name) for each in prepared) for name in self.fields.lists}

    def prepare(self, job: Job) -> tuple[list[Sample], dict[int, str]]:
        """Decode and crop each of a job's samples. Also return the bad files' names, by row."""
        cropped: list[Sample] = []
        bad_files: list[str | None] = []
        decoding = self.decode_each(job)
        with record_function("decode and crop"):
            for part in job.parts(max(1, CROP_BYTES // self.decoded_bytes)):
                decoded, names = zip(*islice(decoding, len(part.indices)))
                cropped += self.crop_each(part, decoded)
                bad_files += names
        return cropped, {row: name for row, name in enumerate(bad_files) if name}

    def decode_each(self, job: Job) -> Iterator[tuple[Sample, str | None]]:
        """Yield what `decode` returns for each of a job's samples, after any transform."""
        for index, stored in self.read_stored(job):
            sample, bad_file = self.decode(job.split, index, stored, job.epoch)
            if self.transform is not None and job.split == "train":
                seed = plan.random_bits(np.array([index]), "transform", self.seed, job.epoch).item()
                sample["image"] = transformed(self.transform, sample["image"], seed)
            yield sample, bad_file

    def read_stored(self, job: Job) -> Iterator[tuple[int, Sample | None]]:
        """Yield each index with its undecoded sample, or with None if that cannot be read."""
        source, indices = self.sources[job.split], job.indices.tolist()
        seeds = dict(zip(indices, self.seeds(job)))

        def attempt(index: int) -> tuple[int, Sample | None]:
            try:  # `ignoring_bad_files` would slow a reader by several per cent
                return index, self.fields.read(source, index, seeds[index])
            except UserError:
                raise
            except Exception:
                return index, None

        return for_each(source, attempt, indices, READ_BYTES // self.full_bytes)

    def seeds(self, job: Job) -> list[int]:
        """Return the seed for reading each of a job's samples. All runs validate alike."""
        key = [self.seed, job.epoch] if job.split == "train" else []
        return plan.random_bits(job.indices, "source", *key).tolist()

    def decode(
        self, split: str, index: int, stored: Sample | None = None, epoch: int = 0
    ) -> tuple[Sample, str | None]:
        """Return what `read` does, and None; or a fallback sample, and the bad file's name.

        Unless on_error is "skip", a bad file is a UserError.
        """
        source, attempt = self.sources[split], index
        for tries in range(FALLBACKS):
            try:
                sample = self.read(split, attempt, None if tries else stored, epoch)
                return sample, source.name(index) if tries else None
            except (UserError, MemoryError):
                raise
            except Exception as error:  # decoders raise many kinds, and each means a bad file
                if self.on_error != "skip":
                    raise UserError(
                        f"Cannot read {source.name(index)}: {error}\n"
                        "Mend it, or pass data.on_error=skip. mode=check lists them all."
                    ) from error
            # Another key would give a resumed run other fallback samples.
            draw = plan.uniform(np.array([index]), 1, "stand-in", tries).item()  # a fixed seed key
            attempt = int(draw * len(source))
        raise UserError(
            f"Cannot read {source.name(index)}, or any of {FALLBACKS - 1} others tried in its "
            "place. Is data.root right, and its disk mounted?"
        )

    def read(self, split: str, index: int, stored: Sample | None = None, epoch: int = 0) -> Sample:
        """Return one sample, decoded but not cropped. Raise whatever its source or decoder does.

        `stored` is the undecoded sample, if that has been read already.
        """
        if not stored:
            (seed,) = self.seeds(Job(split, epoch, np.array([index])))
            stored = self.fields.read(self.sources[split], index, seed)
        if samples.has_mask(stored) != self.has_mask:
            which = "no" if self.has_mask else "a"
            raise ValueError(f"it has {which} mask, unlike {self.info.name}")
        sample = dict(stored)
        if samples.has_image(stored):
            sample["image"] = decode_image(stored["image"], self.options)
        if self.has_mask:
            sample["mask"] = self.decode_mask(stored, sample["image"].shape[1:])

        image, record = samples.image_of(sample), samples.record_of(sample, self.fields.lists)
        if (kind := self.kind_of(image.shape, image.dtype, record)) != self.kind:
            raise UserError(
                f"{self.sources[split].name(index)} has {kind}, but {self.info.name} has "
                f"{self.kind}.\nThey cannot share a batch. Save them alike or, if only their sizes "
                f"differ, set image_size. Name a further field whose shape varies {DECLARE}. "
                "data.fields=[] leaves out a file's further fields."
            )
        return sample

    def decode_mask(self, stored: Sample, size: Sequence[int]) -> Tensor:
        """Return a sample's class numbers, [H, W], as they lie on its image decoded to `size`."""
        mask = masks.class_numbers(stored["mask"], len(self.classes), self.black_and_white)
        return masks.aligned(mask, stored["image"], size)

    def kind_of(self, shape: Sequence[int], dtype: torch.dtype, record: np.ndarray) -> str:
        """Describe what must be the same for samples to share a batch."""
        channels, height, width = shape
        size = "" if self.image_size else f" of {height} x {width}"
        return f"a {channels}-channel {dtype} image{size} and {samples.describe(record.dtype)}"

    def crop_each(self, job: Job, decoded: Sequence[Sample]) -> Iterator[Sample]:
        """Yield each of a job's decoded samples with its image cropped and normalised."""
        if not self.has_image:
            yield from decoded
            return
        sizes = np.array([sample["image"].shape[1:] for sample in decoded])
        outs = [view.size for view in self.views_of(job.split, job.size)]
        for sample, *by_view in zip(decoded, *self.crop_params(job, sizes)):
            images = [
                crops.crop_one(sample["image"], params, out, self.affine, self.interpolation)
                for params, out in zip(by_view, outs)
            ]
            sample["image"] = self.as_field(job.split, images)
            if self.has_mask:
                cut = [masks.crop_one(sample["mask"], *each) for each in zip(by_view, outs)]
                sample["mask"] = self.as_field(job.split, cut)
            yield sample

    def crop_params(self, job: Job, sizes: np.ndarray) -> list[np.ndarray]:
        """Return each view's crop parameters, [N, 9], from the images' heights and widths, [N, 2].

        The first view has the draws that a single one would. See images/crops.py.
        """
        tables = []
        for number, view in enumerate(self.views_of(job.split, job.size)):
            key = [self.seed, job.epoch] + [number] * (number > 0)
            draws = plan.uniform(job.counters, crops.DRAWS, "crop", *key)
            tables.append(view.crop(sizes, draws, view.size))
            if self.dense_fields and not crops.changes_nothing(tables[-1], sizes, view.size):
                raise UserError(
                    f'"{self.dense_fields[0]}" has the size of the image, and a crop or a flip '
                    'would leave it behind. Only a field of whole numbers named "mask" follows the '
                    "image. For two views, use augment.views. Or crop nothing: augment=none, with "
                    "no image_size."
                )
        return tables

    def views_of(self, split: str, size: tuple[int, int] | None = None) -> list[View]:
        """Return a split's views, at a job's size. Only `views` gives more than one."""
        if split == "train" and self.train_views:
            return self.views_by_size[size]
        return [View(self.crops[split], size or self.shapes[split][1:], {})]

    def as_field(self, split: str, by_view: list[Any]) -> Any:
        """Return the whole list where `views` applies, and otherwise its only tensor."""
        return by_view if split == "train" and self.train_views else by_view[0]

    @property
    def classes(self) -> list[str]:
        return self.info.source.classes

    def pixels_at(self, size: tuple[int, int] | None, split: str = "train") -> int:
        """Count the pixels in all the views of a sample, at a job's size."""
        return sum(math.prod(view.size) for view in self.views_of(split, size))

    @property
    def output_bytes(self) -> int:
        """The size of a sample in a batch: its float32 views, any int64 masks, and its fields."""
        unscheduled = (self.pixels_at(None, split) for split in self.crops)
        pixels = max([*unscheduled, *map(self.pixels_at, self.sizes.values())])
        return pixels * (4 * self.shape[0] + 8 * self.has_mask) + self.info.record.nbytes

    @cached_property
    def decoded_bytes(self) -> int:
        """The mean size of a decoded sample, roughly."""
        image = self.info.mean_bytes(self.max_side)
        return image + self.has_mask * image // self.shape[0] + self.info.record.nbytes

    @property
    def total_bytes(self) -> int:
        """The size of all the decoded samples, roughly."""
        return self.decoded_bytes * sum(map(len, self.sources.values()))
