"""augment.views: several crops of each decoded image, each with its own settings and draws."""

from dataclasses import fields, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field

from feedline import keys
from feedline.data.augment.options import AugmentOptions
from feedline.data.images.crops import Crop, RandomResizedCrop, Range
from feedline.errors import UserError

MOST_VIEWS = 64


class ViewKeys(AugmentOptions):
    """Each key that a view leaves out has the value that it has for a single view."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    count: Annotated[int, Field(ge=1, le=MOST_VIEWS)] = 1
    image_size: keys.Size | None = None
    scale: Range | None = None
    ratio: Range | None = None
    flip: keys.Share | None = None


class View(NamedTuple):
    crop: Crop
    size: tuple[int, int]
    options: dict[str, Any]  # of batch augmentation, where they differ from the run's


def make_views(given: Any, crop: Any, size: tuple[int, ...]) -> list[View]:
    """`given` is a number, or a list with the keys of each view."""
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
