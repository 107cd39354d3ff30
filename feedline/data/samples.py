"""A sample, as it leaves its source."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from feedline.data.batch import Target
from feedline.data.sources import Source


def read(source: Source, index: int) -> tuple[Any, Target]:
    """`source.read`, as an image and a target."""
    if not is_plain_pair(sample := source.read(index)):
        from feedline.data.fields.records import as_pair

        return as_pair(sample, source.name(index))
    content, target = sample
    content = bytes(content) if isinstance(content, bytearray | memoryview) else content
    return content, int(target) if isinstance(target, np.integer) else target


def is_plain_pair(sample: Any) -> bool:
    """One image, with a class or a row of numbers."""
    if isinstance(sample, Mapping):
        return False
    image, target = sample
    is_image = isinstance(image, bytes | bytearray | memoryview | Image) or (
        isinstance(image, Tensor) and image.ndim == 3
    )
    is_row = isinstance(target, Tensor) and target.ndim <= 1
    return is_image and (is_row or isinstance(target, int | np.integer))
