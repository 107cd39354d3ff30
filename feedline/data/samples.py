"""Reads a sample from its source, as a dict of named fields. See docs/fields.md.

An "image" that is to be decoded and cropped stays as the source gave it, and so does its "mask".
Any other numbers become a NumPy array, and text stays as it is.

Loaders that keep samples in tables pack those fields into a record, which is one row of a
structured array. So no table or cache needs to know which fields there are.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from feedline.data.batch import PerSample
from feedline.data.seeding import seeded
from feedline.data.sources import Content, Source
from feedline.errors import UserError

Sample = dict[str, Any]
NO_IMAGE = torch.zeros(1, 1, 1, dtype=torch.uint8)  # a table holds this where there is none


def read(source: Source, index: int, seed: int = 0) -> Sample:
    """Read one sample, and decide what each of its parts is. Nothing is decoded yet.

    `seed` decides any random numbers that the source draws.
    """
    if source.needs_seeding:
        with seeded(seed, source.generators):
            item = source.read(index)
    else:
        item = source.read(index)
    if is_pair := not isinstance(item, Mapping):
        image, target = item
        if isinstance(image, bytes) and isinstance(target, int):  # the usual case, done quickly
            return {"image": image, "target": as_array(target, "target", source, index)}
        item = {"image": image, "mask" if is_mask(target) else "target": target}
    sample = {name: value for name, value in item.items() if value is not None}

    image = sample.get("image")
    if isinstance(image, bytearray | memoryview):
        image = sample["image"] = bytes(image)
    is_vector = isinstance(image, Tensor | np.ndarray) and image.ndim != 3  # such as tokens
    to_crop = isinstance(image, Content) and not is_vector
    if not (to_crop or is_vector or isinstance(image, list | tuple | None)):
        raise UserError(
            f"{source.name(index)} has a {type(image).__name__} for an image. An image must be "
            "bytes, a tensor or a Pillow image."
        )

    target = sample.get("target")
    if isinstance(target, float | np.floating):
        sample["target"] = np.array([target], np.float32)
    elif isinstance(target, np.integer) and is_pair and to_crop:  # a class number is an int64
        sample["target"] = int(target)

    for name, value in sample.items():
        if name == "image" and isinstance(value, list | tuple):  # views that the source has made
            sample[name] = [as_array(view, name, source, index) for view in value]
        elif name not in ("image", "target", "mask") and is_text(value):
            continue
        elif not (to_crop and name in ("image", "mask")):
            sample[name] = as_array(value, name, source, index)
    return sample


def is_mask(target: Any) -> bool:
    """Return whether a pair's target is an image file, a Pillow image or a grid of integers."""
    if isinstance(target, int):  # the usual case, for which NumPy would be slow
        return False
    if isinstance(target, bytes | Image):
        return True
    return np.ndim(target) >= 2 and np.asarray(target).dtype.kind in "biu"


def is_text(value: Any) -> bool:
    """Return whether a value is a string, bytes, or a dict or a list as JSON has, but no array."""
    if isinstance(value, str | bytes):
        return True
    if isinstance(value, list | tuple):
        with suppress(TypeError, ValueError, RuntimeError):  # as for rows of several lengths
            if np.asarray(value).dtype.kind in "biufc":
                return False
    return isinstance(value, dict | list | tuple) and is_json(value)


def is_json(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(is_json, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (str, int, float, bytes))


def as_array(value: Any, name: str, source: Source, index: int) -> np.ndarray:
    """Copy a field into an array of numbers, or refuse it by its name and its sample's."""
    if name == "boxes" and getattr(getattr(value, "format", None), "name", "XYXY") != "XYXY":
        raise UserError(f"The boxes of {source.name(index)} must have the format XYXY.")
    try:
        array = np.array(value.numpy(force=True) if isinstance(value, Tensor) else value)
        if array.dtype.kind in "biufc":
            return array
    except (TypeError, ValueError):  # as for bfloat16, or for lists of several lengths
        pass
    kind = getattr(value, "dtype", type(value).__name__)
    raise UserError(
        f'The field "{name}" of {source.name(index)} is a {kind}, which cannot be batched. Leave '
        "it out, or make it a number, or an array of a type that NumPy has. Text can be a field "
        "too, under any other name than image, target and mask."
    )


@contextmanager
def ignoring_bad_files() -> Iterator[None]:
    """Suppress the errors of a bad file, which is reported when its batch comes."""
    try:
        yield
    except UserError:  # such as a library that is missing, or a server that is down
        raise
    except Exception:
        pass


def has_image(sample: Sample) -> bool:
    """Return whether it has an image to decode and crop."""
    return isinstance(sample.get("image"), Content)


def has_mask(sample: Sample) -> bool:
    """Return whether it has a mask that follows an image. A mask of tokens is a plain field."""
    return "mask" in sample and has_image(sample)


def image_of(sample: Sample) -> Any:
    """Return its image to decode and crop, or NO_IMAGE."""
    return sample["image"] if has_image(sample) else NO_IMAGE


def pixels_of(sample: Sample) -> Tensor:
    """Return a decoded sample's image, [C, H, W], with any mask as one more channel."""
    image = image_of(sample)
    return torch.cat([image, sample["mask"][None].to(image.dtype)]) if has_mask(sample) else image


def record_of(sample: Sample, lists: Collection[str] = ()) -> np.ndarray:
    """Pack the arrays that `pixels_of` leaves out into one record, in the order of their names.

    The fields that `lists` names may hold anything, and the record only refers to them.
    """
    values = dict(sample)
    if has_image(sample):
        del values["image"]
        values.pop("mask", None)
    elif isinstance(sample.get("image"), list):
        values |= {f"image/{k}": view for k, view in enumerate(values.pop("image"))}
    layout: list[Any] = [
        (name, object) if name in lists else (name, value.dtype, value.shape)
        for name, value in sorted(values.items())
        if name in lists or isinstance(value, np.ndarray)
    ]
    return np.array(tuple(values[name] for name, *_ in layout), layout)


@lru_cache  # every sample is described, and NumPy is slow to name a type
def describe(record_type: np.dtype) -> str:
    """Name a record's fields, each with its type and shape."""
    parts = (
        f"a list of {name}" if kind.hasobject else f"{name} as {kind.base} {list(kind.shape)}"
        for name, (kind, *_) in (record_type.fields or {}).items()
    )
    return ", ".join(parts) or "no other field"


def unpack(records: np.ndarray) -> dict[str, Any]:
    """Return a tensor on the host, or a list, for each field of [N] records."""
    fields: dict[str, Any] = {}
    for name in records.dtype.names or ():
        column = records[name].copy()
        fields[name] = PerSample(column) if column.dtype.hasobject else torch.from_numpy(column)
    if count := sum(name.startswith("image/") for name in fields):
        fields["image"] = [fields.pop(f"image/{k}") for k in range(count)]
    return fields
