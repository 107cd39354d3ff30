"""Where samples come from. A source knows nothing of devices, crops or batches.

Each file here has `splits(root, classes, training, ...)`, which returns the sources by name:
"val", and "train" too if `training`.
"""

from typing import Literal, Protocol

import numpy as np
from PIL.Image import Image
from torch import Tensor

from feedline.data.batch import Target
from feedline.errors import UserError

Content = bytes | Tensor | Image
SplitKey = str | int | list[str | int] | Literal[False] | None  # data.val_split and its like


class Source(Protocol):
    classes: list[str]  # in label order; empty for regression

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """Where sample `index` is, for messages."""

    def read(self, index: int) -> tuple[Content, Target]:
        """The image and its target.

        The image is a file's bytes, a Pillow image, or a contiguous uint8 or float32 [C, H, W].
        Called from many threads and processes at once. Any exception marks the sample as bad.
        """


def read(source: Source, index: int) -> tuple[Content, Target]:
    """`source.read`, with its result checked."""
    content, target = source.read(index)
    if isinstance(content, bytearray | memoryview):
        content = bytes(content)
    if not isinstance(content, Content):
        raise UserError(
            f"{type(source).__name__}.read gave a {type(content).__name__}. An image must be "
            "bytes, a tensor or a Pillow image."
        )
    return content, int(target) if isinstance(target, np.integer) else target
