"""Batch augmentation for each view, and for its mask."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.data.augment.options import AugmentOptions
from feedline.data.augment.stages import Augment, Stage
from feedline.data.batch import Batch
from feedline.data.fields.dataset import FieldDataset
from feedline.data.fields.masks import IGNORE
from feedline.data.fields.records import unpack
from feedline.data.plan import Job
from feedline.errors import UserError

IN_PLACE = "jitter", "gray", "blur", "solarize", "erase", "model"  # these move no pixel
FOR_MASKS: dict[str, dict[str, Any]] = {  # how each of the others differs for a mask
    "vflip": {},
    "quarter_turns": {},
    "pad": {"black": IGNORE},
    "rotate": {"black": IGNORE, "mode": "nearest"},
}


@dataclass
class FieldAugment(Augment):
    dataset: FieldDataset
    by_view: tuple[dict[str, Stage], ...] = ()  # `stages` then has only those that follow all these

    def __call__(self, batch: Batch, job: Job) -> Batch:
        self.check_whole(batch, job)
        if not self.dataset.has_image:
            return batch
        mask = batch.fields.get("mask")
        if isinstance(batch.images, Tensor):
            batch = self.one_view(batch, mask, job, self.stages)
        else:
            views = [
                self.one_view(
                    replace(batch, images=images), mask and mask[k], job, own | self.stages, k
                )
                for k, (images, own) in enumerate(zip(batch.images, self.by_view))
            ]
            fields = batch.fields | ({"mask": [view["mask"] for view in views]} if mask else {})
            batch = replace(batch, images=[view.images for view in views], fields=fields)
        # With no target of its own, a sample's mask is what a task's `loss` and `scores` get.
        return replace(batch, targets=batch.fields.get("mask")) if batch.targets is None else batch

    def blank(self) -> Any:
        """Without an image to crop, it is whatever the samples have under that name, or None."""
        if self.dataset.has_image:
            return super().blank()
        records = np.zeros(2, self.dataset.info.target.dtype)
        images = unpack(records, self.device).get("image")
        return images[0] if isinstance(images, list) else images

    def one_view(
        self, batch: Batch, mask: Any, job: Job, stages: dict[str, Stage], view: int = 0
    ) -> Batch:
        batch = self.through(stages, batch, job, view)
        if mask is None:
            return batch
        moving: dict[str, Any] = {name: stages[name] for name in stages if name in FOR_MASKS}
        if moving and job.split == "train":
            moving = {name: replace(stage, **FOR_MASKS[name]) for name, stage in moving.items()}
            as_image = Batch(mask[:, None].float(), None, {})
            mask = self.through(moving, as_image, job, view).images[:, 0].long()
        if mask.shape[1:] != batch.images.shape[2:]:
            raise UserError("augment.model changes the images' size, and cannot change the masks'.")
        return replace(batch, fields=batch.fields | {"mask": mask})

    def check_whole(self, batch: Batch, job: Job) -> None:
        lost = [name for name in self.dataset.names if name not in batch.as_dict()]
        if job.split == "train" and self.by_view and isinstance(batch.images, Tensor):
            lost.append("views")
        if lost:
            raise UserError(
                f"The loader has lost the batch's {' and '.join(lost)}. In a loader of your own, "
                "move all of a batch with batch.to(device)."
            )


def assemble(options: AugmentOptions, dataset: FieldDataset, device: torch.device) -> Augment:
    by_view = tuple(
        options.model_copy(update=view.options).stages(dataset, device, view.size)
        for view in dataset.train_views
    )
    single = {} if by_view else options.stages(dataset, device, dataset.shape[1:])
    for name in (name for stages in (single, *by_view) for name in stages):
        if field := left_behind(name, dataset):
            key = "mixup and augment.cutmix" if name == "mix" else name
            raise UserError(f"augment.{key} cannot transform {field}. Leave one or the other out.")
    return FieldAugment(dataset, device, single, by_view=by_view)


def left_behind(stage: str, dataset: FieldDataset) -> str | None:
    """What this stage would have to change too, and cannot."""
    if not dataset.has_image:
        return "samples that have no image"
    if stage == "mix":
        if dataset.train_views or dataset.example_target is None:
            return "several views" if dataset.train_views else "samples that have no target"
        return next((f'"{n}"' for n in dataset.names if n not in ("image", "target")), None)
    if stage not in IN_PLACE and dataset.dense:
        return f'"{dataset.dense[0]}"'
    return "a mask" if dataset.has_mask and stage not in (*IN_PLACE, *FOR_MASKS) else None
