"""Turns what a tensor file or a Dataset's item holds into a sample. See docs/fields.md."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from feedline.data.batch import Target
from feedline.data.images import MAX_PIXELS
from feedline.errors import UserError
from feedline.logs import log


class Further:
    """The fields to batch beside the image and the target: those `wanted`, or else the first's."""

    def __init__(
        self, first: Mapping[Any, Any], taken: Collection[Any], wanted: list[str] | None
    ) -> None:
        free = [name for name in first if name not in taken and isinstance(name, str)]
        if unknown := [name for name in wanted or () if name not in free]:
            raise UserError(f"data.fields has {unknown[0]}, but the further fields are: {free}.")
        self.names, self.unasked, self.known = wanted or [], list[str](), None
        if wanted is None:
            free = [name for name in free if name not in ("image", "target")]  # the others' names
            self.unasked = [name for name in free if is_words(first[name])]
            self.names = [k for k in free if k in ("mask", *self.unasked) or is_numeric(first[k])]
            self.known = {*taken, *(key for key in first if first[key] is not None)}
            if others := ", ".join(str(key) for key in first if key not in (*self.names, *taken)):
                log.warning(f"These fields are left out, unless data.fields lists them: {others}.")

    def of(self, item: Any, name: str) -> dict[str, Any]:
        """Return an item's further fields. Refuse one that would never be batched."""
        for key in item.keys() - self.known if self.known and hasattr(item, "keys") else ():
            if item[key] is not None and (key == "mask" or is_numeric(item[key])):
                raise UserError(
                    f'{name} has the field "{key}", and the first sample has none. Give it to '
                    f"every sample or, to leave it out, add this to the command: "
                    f"'data.fields=[{','.join(self.names)}]'"
                )
        return {key: item.get(key) if key in self.unasked else item[key] for key in self.names}


def is_words(value: Any) -> bool:
    """Return whether a value is a string, or a list of some."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(each, str) for each in value)
    return isinstance(value, str)


def is_numeric(value: Any) -> bool:
    """Return whether a value is numbers that can be batched."""
    with suppress(TypeError, ValueError):
        return isinstance(value, Tensor) or (
            not isinstance(value, Image) and np.asarray(value).dtype.kind in "biufc"
        )
    return False


def is_picture(value: Any) -> bool:
    """Return whether a value is a Pillow image, any bytes, or an array of 3 or more dimensions."""
    return isinstance(value, Image | bytes) or getattr(value, "ndim", 0) >= 3


def is_vector(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim < 2


def special_fields(image: Any, target: Any) -> dict[str, Any] | None:
    """Return the fields of a pair that holds a mask, two views, tokens or a dense target.

    It returns None for an ordinary pair: an image, with a class or some numbers.
    """
    if isinstance(target, Image | bytes):
        return {"image": image, "mask": target}
    if not isinstance(target, Tensor | np.ndarray) or not target.ndim:
        return None
    is_whole = not torch.as_tensor(target).is_floating_point()
    if image is None or is_vector(image):  # such as tokens, and the tokens that follow them
        is_sequence = is_whole and np.prod(target.shape) > 1
        return {"image": image, "target": target} if is_sequence else None
    if target.ndim < 2 or min(target.shape[-2:]) == 1:
        return None
    is_alike = isinstance(image, Tensor) and image.shape == target.shape and target.ndim == 3
    if is_alike and (len(target) > 1 or not is_whole):
        return {"image": [image, target]}  # two views that the source has made
    if is_whole:
        return {"image": image, "mask": target}
    size = image.size[::-1] if isinstance(image, Image) else tuple(getattr(image, "shape", ()))
    is_dense = tuple(target.shape[-2:]) in (size[-2:], size[:2])
    return {"image": image, "target": target} if is_dense else None


def as_sample(image: Any, target: Any, pairs_only: bool, floats: bool = False) -> dict[str, Any]:
    """Return a pair as a dict of the fields that it has.

    `pairs_only` takes every pair for an ordinary one, and `floats` takes whole numbers for amounts.
    """
    if pairs_only or not (sample := special_fields(image, target)):
        sample = {"image": image, "target": None if target is None else as_target(target, floats)}
    if not isinstance(sample["image"], Image | bytes | list | tuple | None):
        sample["image"] = as_image(sample["image"])
    return {name: value for name, value in sample.items() if value is not None}


def as_image(image: Any) -> Tensor:
    """Return a contiguous uint8 or float32 [C, H, W]. A vector, as of tokens, stays as it is."""
    if is_vector(image):
        return torch.as_tensor(image)
    if not isinstance(image, Tensor):
        raise ValueError(f"its image is a {type(image).__name__}, not a tensor")
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise ValueError(f"its image is {image.dtype}. Save it as uint8, or scaled, as float")
    shape = list(image.shape)
    if image.dim() not in (2, 3) or not image.numel():
        raise ValueError(f"its image has shape {shape}, not [C, H, W] or [H, W]")
    if image.dim() == 3 and shape[2] <= 4 < min(shape[:2]):
        raise ValueError(f"its shape {shape} looks like [H, W, C]. Save image.permute(2, 0, 1)")
    if shape[-2] * shape[-1] > MAX_PIXELS:
        raise ValueError(f"its shape {shape} is over the limit of {MAX_PIXELS:,} pixels")
    image = image.detach().reshape(-1, *shape[-2:])
    return (image.float() if image.is_floating_point() else image).contiguous()


def as_target(saved: Any, floats: bool = False) -> Target:
    """Return a class number for a whole number, unless `floats`; and otherwise float32 [K]."""
    try:
        target = torch.as_tensor(saved).detach()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"its target is {saved!r:.40}, not a number or a tensor. For a caption, give a dict "
            'such as {"image": ..., "text": ...}'
        ) from None
    if not floats and not target.is_floating_point():
        if target.numel() != 1:
            raise ValueError(
                "its target is several whole numbers. Give floats, unless it is a class"
            )
        return int(target)
    if not target.numel() or not target.isfinite().all():
        raise ValueError("its target is empty, infinite or NaN")
    return target.float().flatten()
