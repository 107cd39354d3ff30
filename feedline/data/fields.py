"""Decides, once for a run, which fields are stacked and which are lists. See docs/fields.md.

A loader carries a list's entries as they are, in NumPy arrays and strings, which take no file
descriptor and no pinned buffer. `Augment` then brings each list to the device in one copy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.data import samples
from feedline.data.masks import geometry_of
from feedline.data.samples import Sample
from feedline.data.sources import Source
from feedline.errors import UserError

POINTS = "boxes", "keypoints"  # the fields that follow the image's geometry
PER_BOX = "boxes", "labels", "keypoints", "area", "iscrowd"  # as in torchvision's detectors
FRAME = "image geometry"  # a field of our own: the stored height, width and EXIF orientation
DECLARE = "in data.list_fields, or in the attribute list_fields of a source or a Dataset"


class Fields:
    """How a source's further fields are batched, going by some of its samples."""

    def __init__(self, source: Source, surveyed: Sequence[Sample], has_image: bool) -> None:
        own = ("image", "target", "mask") if has_image else ("image", "target")
        names = [name for name in surveyed[0] if name not in own]
        if unknown := [name for name in source.list_fields if name not in names]:
            raise UserError(f"list_fields has {unknown[0]}, but the further fields are: {names}.")
        values = {name: [each[name] for each in surveyed if name in each] for name in names}
        listed = [name for name in names if name in source.list_fields or varies(values[name])]
        self.unasked = source.unasked
        self.points = [name for name in POINTS if name in names and has_image]
        self.per_box = per_box_fields(values, listed) if "boxes" in self.points else []
        are_stacked = self.points == ["keypoints"] and "keypoints" not in listed
        self.keypoints_shape = values["keypoints"][0].shape if are_stacked else None

        # For each list: an empty array of its entries' type, or None if they are not numbers.
        self.lists = {name: empty_like(values[name]) for name in listed + self.per_box}
        if self.per_box and not any(map(length_of, values["boxes"])):  # none showed their type
            self.lists |= {k: np.zeros(0, np.int64) for k in ("labels", "iscrowd") if k in names}
        if self.points:
            self.lists |= {name: empty_like(values[name], np.float32) for name in self.points}
            self.lists[FRAME] = None

    def read(self, source: Source, index: int, seed: int) -> Sample:
        """Do as `samples.read`, and give each entry of a list its field's type."""
        sample = samples.read(source, index, seed)
        if self.points:
            sample[FRAME] = geometry_of(sample["image"])
        for name in source.unasked:  # one split may have text that another lacks
            if name not in self.lists:
                sample.pop(name, None)
        for name in self.unasked:
            sample.setdefault(name, None)
        for name, value in sample.items():
            if name in self.lists:
                sample[name] = as_entry(value, self.lists[name], name)
            elif not isinstance(value, np.ndarray) and name not in ("image", "mask"):
                raise ValueError(f'its "{name}" is not numbers, unlike that of the others')
        if self.points:
            self.check_points(sample)
        return sample

    def check_points(self, sample: Sample) -> None:
        """Raise ValueError, which marks the sample as bad, unless its points can be moved."""
        boxes, keypoints = sample.get("boxes"), sample.get("keypoints", np.zeros(0))
        if boxes is not None:
            if not len(np.atleast_1d(boxes)):
                boxes = sample["boxes"] = boxes.reshape(0, 4)
            is_whole = boxes.shape[1:] == (4,) and np.isfinite(boxes).all()
            if not is_whole or (boxes[:, 2:] < boxes[:, :2]).any():
                raise ValueError('its "boxes" are not [K, 4] of left, top, right and bottom')
            for name in self.per_box:
                if length_of(sample.get(name)) != len(boxes):
                    raise ValueError(f'its "{name}" has no entry for each of {len(boxes)} boxes')
        if self.keypoints_shape and keypoints.shape != self.keypoints_shape:
            raise ValueError(f'its "keypoints" have another shape. Name them {DECLARE}')
        if keypoints.size and keypoints.shape[1:][-1:] not in ((2,), (3,)):
            raise ValueError('its "keypoints" are not [K, P, 2], or [K, P, 3] with a visibility')


def varies(values: Sequence[Any]) -> bool:
    """Return whether a field's values cannot be stacked, or are empty and so show no shape."""
    if not all(isinstance(value, np.ndarray) and value.size for value in values):
        return True
    return len({value.shape for value in values}) > 1


def length_of(value: Any) -> int | None:
    has_rows = value.ndim if isinstance(value, np.ndarray) else isinstance(value, list | tuple)
    return len(value) if has_rows else None


def per_box_fields(values: dict[str, list[Any]], listed: list[str]) -> list[str]:
    """Name the fields that have an entry for each box, and so must lose it with the box."""
    lengths = {name: list(map(length_of, each)) for name, each in values.items()}
    known = [name for name in PER_BOX if name in values and lengths[name][0] is not None]
    others = [name for name in values if name not in known and lengths[name] == lengths["boxes"]]
    if unclear := [name for name in others if name not in listed and name != "boxes"]:
        raise UserError(
            f'"{unclear[0]}" has as many entries as there are boxes, in all the samples tried. If '
            f"it has one for each box, name it {DECLARE}. If not, give it the shape [1, N]."
        )
    return known + others


def empty_like(values: Sequence[Any], dtype: Any = None) -> np.ndarray | None:
    """Return an array with no rows, of a type that suits all these values; or None for text."""
    if not dtype and not all(isinstance(value, np.ndarray) for value in values):
        return None
    if not (filled := [value for value in values if getattr(value, "size", 0)]):
        return np.zeros(0, dtype or getattr(values[0], "dtype", None))
    return np.zeros((0, *filled[0].shape[1:]), dtype or np.result_type(*filled))


def as_entry(value: Any, empty: np.ndarray | None, name: str) -> Any:
    """Return one sample's value of a list, for which `empty_like` gave `empty`."""
    is_array = isinstance(value, np.ndarray)
    if empty is None:
        return value.tolist() if is_array else value  # such as [], among lists of words
    if is_array and value.shape == (0,):
        return empty
    if not is_array or (value.size and not np.can_cast(value.dtype, empty.dtype, "same_kind")):
        raise ValueError(f'its "{name}" is not {empty.dtype}, as that of the others is')
    return value.astype(empty.dtype, copy=False)
