"""From what a tensor file or a Dataset's item holds to a sample. See docs/fields.md."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from feedline.errors import UserError
from feedline.logs import log


def further_fields(item: Mapping[Any, Any], taken: Any, wanted: list[str] | None) -> list[str]:
    """The names to batch, beside those `taken` for the image and the target."""
    free = [name for name in item if name not in taken and isinstance(name, str)]
    if wanted is not None and (unknown := [name for name in wanted if name not in free]):
        raise UserError(f"data.fields has {unknown[0]}, but the further fields are: {free}.")
    free = [name for name in free if name not in ("image", "target")]  # those names are the others'
    if wanted is not None:
        return wanted
    kept = [name for name in free if name == "mask" or is_numeric(item[name])]
    if others := [str(name) for name in item if name not in (*kept, *taken)]:
        log.warning(f"These fields cannot be batched, and are left out: {', '.join(others)}.")
    return kept


def is_numeric(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return isinstance(value, Tensor) or (
            not isinstance(value, Image) and np.asarray(value).dtype.kind in "biufc"
        )
    return False


def is_picture(value: Any) -> bool:
    return isinstance(value, Image | bytes) or getattr(value, "ndim", 0) >= 3


def is_vector(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim < 2


def unusual(image: Any, target: Any) -> dict[str, Any] | None:
    """The fields of a pair that is not an image with a class or some numbers, if it is one."""
    if isinstance(target, Image | bytes):
        return {"image": image, "mask": target}
    if not isinstance(target, Tensor | np.ndarray) or not target.ndim:
        return None
    is_whole = not torch.as_tensor(target).is_floating_point()
    if image is None or is_vector(image):  # such as tokens, and the tokens that follow them
        return (
            {"image": image, "target": target} if is_whole and np.prod(target.shape) > 1 else None
        )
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
