"""The data set for samples that have further fields, a mask or several views.

All loaders make such a batch in `finish`, the CPU's too, so there is one form of each step.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.data import plan, uncropped
from feedline.data.batch import Batch, Sample, Target
from feedline.data.dataset import Dataset
from feedline.data.fields import masks, records
from feedline.data.fields.records import Masked
from feedline.data.fields.views import View, make_views
from feedline.data.images import crops
from feedline.data.images.decoded import Decoded
from feedline.data.plan import Job
from feedline.data.transfer import to_device
from feedline.errors import UserError


@dataclass
class FieldDataset(Dataset):
    view_keys: Any = None  # augment.views

    def __post_init__(self) -> None:
        super().__post_init__()
        first = self.info.first
        sample, (content, record) = records.as_dict(first), records.as_pair(first, "")
        self.names, self.of_dicts = list(sample), isinstance(first, Mapping)
        self.has_image, self.has_mask = content is not records.NO_IMAGE, isinstance(content, Masked)
        self.example_target = None
        if "target" in sample:
            target = record["target"]
            is_class = target.ndim == 0 and target.dtype.kind in "biu"
            self.example_target = int(target) if is_class else torch.tensor(target)
        elif self.has_mask and not self.of_dicts:
            self.example_target = torch.from_numpy(masks.read_mask(content.mask))

        if self.view_keys and not self.has_image:
            raise UserError("augment.views needs an image to crop, and these samples have none.")
        if self.transform is not None and (self.has_mask or not self.has_image):
            raise UserError(
                "augment.transform takes only an image, so it would leave a mask behind, and "
                "cannot change other fields. Do that work in the source, or leave it out."
            )
        self.black_and_white = self.has_mask and self.is_black_and_white()  # not in each worker
        self.train_views = []
        if self.view_keys:
            self.train_views = make_views(self.view_keys, self.crops["train"], self.shape[1:])
        # A field of the image's size, such as a depth map, would not match a crop of the image.
        size = sorted(self.info.sizes[0]) if self.has_image else None
        self.dense = [n for n in record.dtype.names or () if sorted(record[n].shape[-2:]) == size]

    @property
    def output_bytes(self) -> int:
        pixels = max(sum(np.prod(view.size) for view in self.views_of(s)) for s in self.crops)
        return int(pixels) * (4 * self.shape[0] + 8 * self.has_mask) + self.record_bytes

    @cached_property
    def decoded_bytes(self) -> int:
        image = self.info.mean_bytes(self.max_side)
        return image + self.has_mask * image // self.shape[0] + self.record_bytes

    @property
    def record_bytes(self) -> int:
        return np.asarray(self.info.target).nbytes

    def is_black_and_white(self) -> bool | None:
        """A source may say so. Otherwise some masks are tried, and None means they did not tell."""
        if (known := getattr(self.info.source, "black_and_white", None)) is not None:
            return known
        if len(self.classes) > 2:
            return False
        values = set[int]()
        for _, content, _ in self.info.samples(whole=True):
            with suppress(Exception):  # a bad file is reported when its batch comes
                values |= masks.values_in(masks.read_mask(content.mask))
        if not self.classes and values - {0, 1, masks.IGNORE}:  # those are more than two
            return False
        return masks.is_black_and_white(values) or None

    def describe_target(self, target: Target) -> str:
        is_record = isinstance(target, np.ndarray) and target.dtype.names is not None
        return records.describe(target) if is_record else super().describe_target(target)

    def pixels_of(self, content: Any) -> Tensor:
        if isinstance(content, Masked) != self.has_mask:
            raise ValueError(
                f"it has {'no' if self.has_mask else 'a'} mask, unlike {self.info.name}"
            )
        if not self.has_mask:
            return super().pixels_of(content)
        mask = masks.read_mask(content.mask)
        is_open = self.black_and_white is None and 1 not in mask  # which is the quicker test
        if is_open and masks.is_black_and_white(masks.values_in(mask)):
            raise ValueError(f"its mask has only 0 and 255, unlike the others. {masks.UNCLEAR}")
        count = 1 if self.black_and_white else len(self.classes) or masks.IGNORE
        if (strange := (mask >= count) & (mask != masks.IGNORE)).any():
            allowed = "0 and 255" if self.black_and_white else f"0 to {count - 1}, and 255 for none"
            raise ValueError(
                f"its mask has the value {mask[strange][0]}, but the classes are {allowed}"
            )
        image = super().pixels_of(content.image)
        mask = mask // masks.IGNORE if self.black_and_white else mask
        return torch.cat(
            [image, masks.aligned(mask, content.image, image.shape[1:]).to(image.dtype)]
        )

    def kind_of_sample(self, sample: Sample) -> str:
        image = sample.image[: len(sample.image) - self.has_mask]
        return super().kind_of_sample(sample._replace(image=image))

    def views_of(self, split: str) -> list[View]:
        if split == "train" and self.train_views:
            return self.train_views
        return [View(self.crops[split], self.shapes[split][1:], {})]

    def view_tables(self, job: Job, sizes: np.ndarray) -> list[np.ndarray]:
        """The first view has the draws that a single one would."""
        tables = []
        for number, view in enumerate(self.views_of(job.split) if self.has_image else ()):
            key = [self.seed, job.epoch] + [number] * (number > 0)
            tables.append(
                view.crop(sizes, plan.uniform(job.indices, crops.DRAWS, "crop", *key), view.size)
            )
        return tables or [crops.table(0, 0, *sizes.T, 1, 1, 0, 0, 0)]

    def make_on_cpu(self, job: Job) -> Batch:
        made = [
            uncropped.finish(self, part, uncropped.decode_all(self, part))
            for part in uncropped.parts(self, job)
        ]
        return uncropped.join(made)

    def finish(self, job: Job, decoded: Decoded, skipped: dict[int, str]) -> Batch:
        """`decoded` has the job's samples, in its order."""
        device, rows = decoded.blocks[0].device, decoded.rows
        if rows["target"].dtype.names is None:  # plain pairs, with several views
            fields = {"target": to_device(torch.from_numpy(rows["target"].copy()), device)}
        else:
            fields = records.unpack(rows["target"], device)
        if self.has_image:
            fields |= self.cropped(job, decoded)
        return Batch(fields.pop("image", None), fields.pop("target", None), skipped, fields)

    def cropped(self, job: Job, decoded: Decoded) -> dict[str, Any]:
        affine, made = to_device(self.affine, decoded.blocks[0].device), dict[str, list[Tensor]]()
        colours = replace(decoded, rows=decoded.rows.copy())
        colours.rows["shape"][:, 0] = self.shape[0]  # without the mask
        tables = self.view_tables(job, decoded.rows["size"])
        for view, table in zip(self.views_of(job.split), tables):
            self.check_dense(table, view, decoded.rows["size"])
            table[:, :2] -= decoded.rows["corner"]
            images = uncropped.crop_many(colours, table, view.size, affine, self.interpolation)
            made.setdefault("image", []).append(images)
            if self.has_mask:
                made.setdefault("mask", []).append(masks.crop_masks(decoded, table, view.size))
        as_lists = job.split == "train" and self.train_views
        return {name: each if as_lists else each[0] for name, each in made.items()}

    def check_dense(self, table: np.ndarray, view: View, sizes: np.ndarray) -> None:
        height, width = view.size
        whole = (table == [0, 0, width, height, width, height, 0, 0, 0]).all()
        if self.dense and not (whole and (sizes == view.size).all()):
            raise UserError(
                f'"{self.dense[0]}" has the size of the image, and a crop or a flip would leave it '
                'behind. Only a field of whole numbers named "mask" follows the image. For two '
                "views, use augment.views. Or crop nothing: augment=none, with no image_size."
            )
