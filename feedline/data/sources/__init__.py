"""Where samples come from. A source knows nothing of devices, crops or batches.

Each file here has `splits(root, classes, training, ...)`, which returns the sources by name:
"val", and "train" too if `training`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Protocol

import numpy as np
from PIL.Image import Image
from torch import Tensor

from feedline.data.batch import Target
from feedline.data.sources.in_flight import in_flight

Content = bytes | Tensor | Image
SplitKey = str | int | list[str | int] | Literal[False] | None  # data.val_split and its like


class Source(Protocol):
    classes: list[str]  # in label order; empty for regression

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """Where sample `index` is, for messages."""

    def read(self, index: int) -> Any:
        """The image and its target, or a dict of fields: see docs/fields.md.

        The image is a file's bytes, a Pillow image, or a contiguous uint8 or float32 [C, H, W].
        Called from many threads and processes at once. Any exception marks the sample as bad.
        """


def read(source: Source, index: int) -> tuple[Any, Target]:
    """`source.read`, as an image and a target."""
    if not is_plain_pair(sample := source.read(index)):
        from feedline.data.fields.records import as_pair

        return as_pair(sample, source.name(index))
    content, target = sample
    content = bytes(content) if isinstance(content, bytearray | memoryview) else content
    return content, int(target) if isinstance(target, np.integer) else target


def for_each(
    source: Source, work: Callable[[int], Any], indices: Iterable[int], most: int = 16
) -> Iterator[Any]:
    """`work` reads one sample. On slow storage several run at once, if the source allows that."""
    most = most if getattr(source, "thread_safe", True) else 1
    return getattr(source, "in_flight", in_flight)(work, indices, most)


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
