"""Turns any sample into the pair that loaders carry: an image, and a record of all the rest.

A record is one row of a NumPy structured array. It travels, and is cached, wherever a class number
would, so no loader needs to know what is in it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from feedline.data.transfer import to_device
from feedline.errors import UserError

NO_IMAGE = torch.zeros(1, 1, 1, dtype=torch.uint8)  # loaders carry this where there is none


class Masked(NamedTuple):
    image: bytes | Tensor | Image
    mask: Any  # likewise, or an array


def as_dict(sample: Any) -> dict[str, Any]:
    """A pair whose target is a picture, or a grid of whole numbers, has a mask."""
    if isinstance(sample, Mapping):
        return {name: value for name, value in sample.items() if value is not None}
    image, target = sample
    is_grid = np.ndim(target) >= 2 and not isinstance(target, Image)
    is_mask = isinstance(target, bytes | Image) or (
        is_grid and np.asarray(target).dtype.kind in "biu"
    )
    return as_dict({"image": image, "mask" if is_mask else "target": target})


def as_pair(sample: Any, where: str) -> tuple[Any, np.ndarray]:
    fields = as_dict(sample)
    image, mask = fields.pop("image", None), fields.pop("mask", None)
    if isinstance(image, list | tuple):  # views that the source has made itself
        fields, image = {f"image/{k}": view for k, view in enumerate(image)} | fields, None
    elif isinstance(image, Tensor | np.ndarray) and image.ndim != 3:  # vectors or tokens
        fields, image = {"image": image} | fields, None
    if isinstance(image, bytearray | memoryview):
        image = bytes(image)
    if not isinstance(image, bytes | Tensor | Image | None):
        raise UserError(
            f"{where} has a {type(image).__name__} for an image. An image must be bytes, a "
            "tensor or a Pillow image."
        )
    if mask is not None and image is None:  # such as a mask of tokens, which has no geometry
        fields["mask"], mask = mask, None
    if isinstance(target := fields.get("target"), float | np.floating):
        fields["target"] = np.array([target], np.float32)  # as in a pair
    content = NO_IMAGE if image is None else image if mask is None else Masked(image, mask)
    return content, record_of(fields, where)


def record_of(fields: dict[str, Any], where: str) -> np.ndarray:
    arrays = {}
    for name in sorted(fields):
        value = fields[name]
        try:
            arrays[name] = (
                value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
            )
            is_numeric = arrays[name].dtype.kind in "biufc"
        except (TypeError, ValueError):  # as for bfloat16, or for lists of several lengths
            is_numeric = False
        if not is_numeric:
            kind = getattr(value, "dtype", type(value).__name__)
            raise UserError(
                f'The field "{name}" of {where} is a {kind}, which cannot be batched. Leave it '
                "out, or make it a number, or an array of a type that NumPy has."
            )
    layout = [(name, array.dtype, array.shape) for name, array in arrays.items()]
    return np.array(tuple(arrays.values()), layout)


def describe(record: np.ndarray) -> str:
    names = record.dtype.names or ()
    parts = (f"{name} as {record[name].dtype} {list(record[name].shape)}" for name in names)
    return ", ".join(parts) or "no other field"


def unpack(records: np.ndarray, device: torch.device) -> dict[str, Any]:
    """A tensor for each field, from [N] records."""
    names = records.dtype.names or ()
    fields: dict[str, Any] = {n: to_device(torch.tensor(records[n].copy()), device) for n in names}
    if count := sum(name.startswith("image/") for name in names):
        fields["image"] = [fields.pop(f"image/{k}") for k in range(count)]
    return fields
