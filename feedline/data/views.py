"""What each training view of an image gets: its crop, its batch augmentation and any transform.

One decoded image may give several views, each with its own settings and draws. The keys are those
under `augment` in conf/config.yaml.
"""

from contextlib import suppress
from dataclasses import fields, replace
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter, ValidationError
from torch import Tensor

from feedline import keys
from feedline.data.images.crops import Crop, RandomResizedCrop, Range
from feedline.data.seeding import generators_in, seeded
from feedline.errors import UserError
from feedline.keys import Share

Alpha = Annotated[float, Field(ge=0, le=1000)]
MOST_VIEWS = 64


class AugmentOptions(BaseModel):
    """The keys of batch augmentation. docs/augmentation.md says what each does."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    vflip: Share = 0.0
    quarter_turns: bool = False
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    jitter: Share | Annotated[list[Share], Field(min_length=4, max_length=4)] = 0.0
    jitter_chance: Share = 1.0
    gray: Share = 0.0
    blur: Share = 0.0
    solarize: Share = 0.0
    pad: Annotated[int, Field(ge=0, le=256)] = 0
    trivial: bool = False
    erase: Share = 0.0
    mixup: Alpha = 0.0
    cutmix: Alpha = 0.0


class ViewKeys(AugmentOptions):
    """The keys of one entry of augment.views. Those left out are as for a single view."""

    count: Annotated[int, Field(ge=1, le=MOST_VIEWS)] = 1
    image_size: keys.Size | None = None
    scale: Range | None = None
    ratio: Range | None = None
    flip: Share | None = None


class View(NamedTuple):
    crop: Crop
    size: tuple[int, int]
    options: dict[str, Any]  # of batch augmentation, where they differ from the run's


def make_views(given: Any, crop: Any, size: tuple[int, ...]) -> list[View]:
    """Make the views from augment.views, which is a number or a list of each view's keys."""
    views = []
    for number, entry in enumerate([{"count": given}] if isinstance(given, int) else given):
        entry = {k: list(v) if isinstance(v, tuple) else v for k, v in entry.items()}
        if unknown := sorted(entry.keys() - ViewKeys.model_fields.keys()):
            known = ", ".join(k for k in ViewKeys.model_fields if k not in ("mixup", "cutmix"))
            raise UserError(f"A view has no key {unknown[0]}. It may have: {known}.")
        keys.check(ViewKeys, entry, f"augment.views[{number}]")
        count, own_size = entry.pop("count", 1), entry.pop("image_size", None) or size
        of_crop: dict[str, Any] = {
            key: entry.pop(key) for key in ("scale", "ratio", "flip") if key in entry
        }
        if of_crop.keys() <= {each.name for each in fields(crop)}:
            own_crop = replace(crop, **of_crop)
        else:
            own_crop = replace(RandomResizedCrop(flip=getattr(crop, "flip", 0.5)), **of_crop)
        height, width = np.broadcast_to(own_size, 2).tolist()
        views += [View(own_crop, (height, width), entry)] * count
    return views


def sizes_by_epoch(schedule: Any) -> dict[int, tuple[int, int]]:
    """Check image_size_schedule, and return each of its heights and widths by its first epoch."""
    kind = TypeAdapter(list[tuple[NonNegativeInt, keys.Size]])
    with suppress(ValidationError):
        pairs = kind.validate_python(schedule)
        if all(one[0] < other[0] for one, other in pairwise(pairs)):
            return {epoch: tuple(np.broadcast_to(size, 2).tolist()) for epoch, size in pairs}
    raise UserError(
        f"image_size_schedule is {schedule}. It takes pairs of a first epoch and a size, with the "
        "epochs rising, as in 'image_size_schedule=[[0,128],[20,176]]'."
    )


def transformed(transform: Any, image: Tensor, seed: int) -> Tensor:
    """Apply augment.transform, a function of the user's own, to a copy of one decoded image."""
    with seeded(seed, generators_in(transform)):
        if hasattr(transform, "set_random_state"):  # Albumentations
            result = transform(image=image.permute(1, 2, 0).numpy().copy())["image"]
        else:
            result = transform(image.clone())  # a source may hand out its own memory
    if isinstance(result, Image.Image | np.ndarray):
        result = torch.tensor(np.atleast_3d(np.array(result))).permute(2, 0, 1)
    kind = (result.dtype, result.shape[:-2]) if isinstance(result, Tensor) else None
    if kind != (image.dtype, image.shape[:-2]):
        raise UserError(
            f"augment.transform must give back a {len(image)}-channel {image.dtype} image. Leave "
            "out ToTensor and Normalize, since the loader crops and normalises afterwards."
        )
    return result.as_subclass(Tensor).contiguous()
