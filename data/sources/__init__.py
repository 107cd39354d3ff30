"""Where samples come from. A source knows nothing of devices, crops or batches.

Each file here has `splits(root, classes, training, ...)`, which returns the sources by name:
"val", and "train" too if `training`.
"""

from typing import Protocol

from torch import Tensor

from feedline.data.batch import Target


class Source(Protocol):
    classes: list[str]  # in label order; empty for regression

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """Where sample `index` is, for messages."""

    def read(self, index: int) -> tuple[bytes | Tensor, Target]:
        """An image file's bytes, or a contiguous uint8 or float32 [C, H, W]; and its target.

        Called from many threads and processes at once. Any exception marks the sample as bad.
        """
