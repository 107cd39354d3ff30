"""Augmentation of whole batches, on the device. It follows the loader, so it is written once.

Each view of a batch runs through a list of stages, and each sample has its own random numbers.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from feedline.data import plan
from feedline.data.batch import Batch, PerSample
from feedline.data.dataset import Dataset
from feedline.data.fields import FRAME
from feedline.data.masks import IGNORE
from feedline.data.plan import Job
from feedline.data.points import Points, decoded_sizes
from feedline.data.samples import unpack
from feedline.data.transfer import all_to_device, to_device
from feedline.data.views import AugmentOptions
from feedline.errors import UserError
from feedline.logs import log

IN_PLACE = "jitter", "gray", "blur", "solarize", "erase"  # the stages that move no pixel
FOR_MASKS: dict[str, dict[str, Any]] = {  # those that move masks and points, and how for a mask
    "vflip": {},
    "quarter_turns": {},
    "pad": {"black": IGNORE},
    "rotate": {"black": IGNORE, "mode": "nearest"},
}


class Stage:
    """One kind of augmentation."""

    draws: int = 1  # how many random numbers each sample needs
    validate: bool = False  # whether validation batches go through it too

    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        """Return the changed batch, without making the host wait for the GPU.

        `draws` is [N, self.draws], from [0, 1).
        """
        raise NotImplementedError

    def move(self, points: Points, draws: np.ndarray) -> None:
        """Move boxes and keypoints as the same draws move the pixels. Most stages move none."""


Stages = Mapping[str, Stage]  # in order. A stage's name seeds its draws


@dataclass
class Augment:
    """All that happens to a data set's batches once a loader has brought them to the device."""

    dataset: Dataset
    device: torch.device
    options: AugmentOptions
    layout: torch.memory_format = torch.preserve_format  # by default, as the loader left them
    last_stages: Stages = field(default_factory=dict)  # these follow the others, on every view
    without: Collection[str] = ()  # the names of stages to leave out of every view

    def __post_init__(self) -> None:
        own = [(view.options, view.size) for view in self.dataset.train_views]
        if self.last_stages and (points := self.dataset.fields.points):
            key = next(iter(self.last_stages))
            raise UserError(f'augment.{key} cannot move "{points[0]}". Leave one or the other out.')
        self.by_view: list[Stages] = []
        for changes, size in own or [({}, self.dataset.shape[1:])]:
            options = self.options.model_copy(update=changes)
            stages = {**make_stages(options, self.dataset, self.device, size), **self.last_stages}
            self.by_view.append({name: stages[name] for name in stages if name not in self.without})

    def __call__(self, batch: Batch, job: Job) -> Batch:
        """Augment each view of a job's batch, and its mask. Bring its lists to the device."""
        self.check_whole(batch, job)
        if self.dataset.fields.lists:
            batch = replace(batch, fields=self.with_lists_ready(batch.fields, job))
        if not self.dataset.has_image:
            return batch
        masks = batch.fields.get("mask")
        if isinstance(batch.images, Tensor):
            batch = self.one_view(batch, masks, job, 0)
        else:
            views = [
                self.one_view(replace(batch, images=images), masks and masks[number], job, number)
                for number, images in enumerate(batch.images)
            ]
            fields = batch.fields | ({"mask": [view["mask"] for view in views]} if masks else {})
            batch = replace(batch, images=[view.images for view in views], fields=fields)
        # With no target of its own, a sample's mask is what a task's `loss` and `scores` get.
        return replace(batch, targets=batch.fields.get("mask")) if batch.targets is None else batch

    def with_lists_ready(self, given: dict[str, Any], job: Job) -> dict[str, Any]:
        """Return a batch's fields with their points moved, and their arrays on the device."""
        kinds, fields = self.dataset.fields, dict(given)
        by_view = self.moved(fields, np.array(fields.pop(FRAME)), job) if kinds.points else [{}]

        def ready(name: str, entries: Any) -> Any:
            if name == "keypoints" and kinds.keypoints_shape:
                return to_device(torch.from_numpy(np.stack(entries)), self.device)
            is_text = kinds.lists[name] is None
            return PerSample(entries if is_text else all_to_device(entries, self.device))

        for name in kinds.lists.keys() & fields.keys():
            if name in by_view[0]:
                views = [ready(name, view[name]) for view in by_view]
                fields[name] = self.dataset.as_field(job.split, views)
            else:
                fields[name] = ready(name, fields[name])
        return fields

    def moved(self, fields: dict[str, Any], frames: np.ndarray, job: Job) -> list[dict[str, Any]]:
        """Take the boxes and keypoints the way that their images went, for each view."""
        dataset, by_view = self.dataset, []
        sizes = decoded_sizes(frames, dataset.max_side)
        tables = dataset.crop_params(job, sizes)
        for number, view in enumerate(dataset.views_of(job.split, job.size)):
            points = Points(fields, frames)
            points.make_upright(frames[:, 2])
            points.resize(sizes[:, ::-1])
            points.crop(tables[number], view.size)
            for _, stage, draws in self.with_draws(self.by_view[number], job, number):
                stage.move(points, draws)
            by_view.append(points.moved(fields, dataset.fields.per_box))
        return by_view

    def one_view(self, batch: Batch, mask: Tensor | None, job: Job, view: int) -> Batch:
        """Augment a batch that has one view's images, and move `mask` as they were moved."""
        stages = self.by_view[view]
        batch = self.run(stages, batch, job, view)
        if mask is None:
            return batch
        moving: dict[str, Any] = {name: stages[name] for name in stages if name in FOR_MASKS}
        if moving and job.split == "train":
            moving = {name: replace(stage, **FOR_MASKS[name]) for name, stage in moving.items()}
            as_image = Batch(mask[:, None].float(), None, {})
            mask = self.run(moving, as_image, job, view).images[:, 0].long()
        if mask.shape[1:] != batch.images.shape[2:]:
            raise UserError("augment.model changes the images' size, and cannot change the masks'.")
        return replace(batch, fields=batch.fields | {"mask": mask})

    def with_draws(
        self, stages: Stages, job: Job, view: int
    ) -> Iterator[tuple[str, Stage, np.ndarray]]:
        """Yield each of the stages that the job's split has, with its name and its own draws."""
        training = job.split == "train"
        key = [self.dataset.seed, job.epoch] * training + [view] * (view > 0)  # all validate alike
        for name, stage in stages.items():
            if training or stage.validate:
                yield name, stage, plan.uniform(job.counters, stage.draws, "augment", name, *key)

    def run(self, stages: Stages, batch: Batch, job: Job, view: int) -> Batch:
        """Apply the stages in turn, and then the layout."""
        for name, stage, draws in self.with_draws(stages, job, view):
            with record_function(f"augment: {name}"):
                batch = stage(batch, draws)
        if self.layout == torch.preserve_format:
            return batch
        return replace(batch, images=batch.images.contiguous(memory_format=self.layout))

    def blank(self, size: Sequence[int] | None = None) -> Any:
        """Return two empty validation images, or two of this size, as the model would get them.

        Without an image to crop, they are whatever the samples have under that name, or None.
        """
        if not self.dataset.has_image:
            images = unpack(np.zeros(2, self.dataset.info.record.dtype)).get("image")
            images = images[0] if isinstance(images, list) else images
            return None if images is None else images.to(self.device)
        channels, *usual = self.dataset.shapes["val"]
        images = torch.zeros(2, channels, *size or usual, device=self.device)
        batch, job = Batch(images, images.new_zeros(2), {}), Job("val", 0, np.arange(2))
        return self.run(self.by_view[0], batch, job, 0).images

    def check_whole(self, batch: Batch, job: Job) -> None:
        """Refuse a batch from which a loader has dropped a field or the views."""
        present = batch.as_dict()
        lost = [name for name in self.dataset.names if name not in present]
        if job.split == "train" and self.dataset.train_views and isinstance(batch.images, Tensor):
            lost.append("views")
        if lost:
            raise UserError(
                f"The loader has lost the batch's {' and '.join(lost)}. In a loader of your own, "
                "move all of a batch with batch.to(device)."
            )


def make_stages(
    options: AugmentOptions, dataset: Dataset, device: torch.device, size: Sequence[int]
) -> Stages:
    """Build the stages that are switched on, for a view of this size. Import only their files."""
    check_options(options, dataset, size)
    scale, shift = dataset.affine.to(device)[:, :, None, None]
    jitter = options.jitter if isinstance(options.jitter, list) else [options.jitter] * 3 + [0]
    every: dict[str, tuple[Any, ...]] = {  # in the order of running: a class, and its arguments
        "vflip": ("geometry:VerticalFlip", options.vflip),
        "quarter_turns": ("geometry:QuarterTurns",),
        "rotate": ("geometry:Rotate", options.rotate, shift),
        "jitter": ("colour:Jitter", jitter, options.jitter_chance, scale, shift),
        "gray": ("colour:Gray", options.gray, scale, shift),
        "blur": ("colour:Blur", options.blur),
        "solarize": ("colour:Solarize", options.solarize, scale, shift),
        "pad": ("geometry:PadAndCrop", options.pad, shift),
        "trivial": ("trivial:TrivialAugment", scale, shift),
        "erase": ("geometry:Erase", options.erase),
        "mix": ("mix:Mix", options.mixup, options.cutmix, len(dataset.classes)),
    }
    switches = dict(options) | {"mix": options.mixup or options.cutmix}
    stages = {}
    for name, (stage, *arguments) in every.items():
        if switches[name]:
            if what := left_behind(name, dataset):
                key = "mixup and augment.cutmix" if name == "mix" else name
                raise UserError(
                    f"augment.{key} cannot transform {what}. Leave one or the other out."
                )
            stages[name] = resolve_name(f"{__package__}.{stage}")(*arguments)
    if "mix" in stages and (text := dataset.info.source.unasked):
        log.warning(f"Text cannot be mixed, so training leaves out: {', '.join(text)}.")
    return stages


def check_options(options: AugmentOptions, dataset: Dataset, size: Sequence[int]) -> None:
    """Refuse a stage that does not suit the images' type or shape, or the targets."""
    channels = dataset.shape[0]
    for name in "jitter", "gray", "solarize", "trivial":
        if getattr(options, name) and (dataset.dtype != torch.uint8 or channels not in (1, 3)):
            raise UserError(f"augment.{name} needs uint8 gray or RGB. The data has {dataset.kind}.")
    for height, width in size, *dataset.sizes.values():
        if options.quarter_turns and height != width:
            raise UserError(f"augment.quarter_turns needs square images, not {height} x {width}.")
    unnamed = isinstance(dataset.example_target, int) and not dataset.classes
    if (options.mixup or options.cutmix) and unnamed:
        raise UserError("mixup and cutmix need to know the classes. Pass their names.")


def left_behind(stage: str, dataset: Dataset) -> str | None:
    """Name what this stage would have to change too, and cannot."""
    if not dataset.has_image:
        return "samples that have no image"
    if stage == "mix":
        if dataset.train_views or dataset.example_target is None:
            return "several views" if dataset.train_views else "samples that have no target"
        handled = "image", "target", *dataset.info.source.unasked
        return next((f'"{name}"' for name in dataset.names if name not in handled), None)
    if stage in IN_PLACE:
        return None
    if fixed := dataset.dense_fields + dataset.fields.points * (stage not in FOR_MASKS):
        return f'"{fixed[0]}"'
    return "a mask" if dataset.has_mask and stage not in FOR_MASKS else None
