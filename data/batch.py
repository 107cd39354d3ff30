"""What loaders pass around."""

from typing import NamedTuple

import torch
from torch import Tensor

Target = int | Tensor  # a class number, or float32 [K] for regression


class Sample(NamedTuple):
    image: Tensor  # [C, H, W]
    target: Target
    skipped: str | None = None  # the unreadable file that this sample stands in for


class Batch(NamedTuple):
    images: Tensor  # float32 [N, C, H, W], normalised
    targets: Tensor  # int64 [N], or float32 [N, K] for regression
    skipped: dict[int, str]  # by row: the unreadable file that the row stands in for

    @property
    def nbytes(self) -> int:
        return self.images.nbytes + self.targets.nbytes

    def chunks(self, count: int) -> list["Batch"]:
        """Its rows in `count` parts, or in fewer if it is too short."""
        if count == 1:
            return [self]
        parts = zip(self.images.chunk(count), self.targets.chunk(count))
        return [Batch(images, targets, {}) for images, targets in parts]

    def clone(self) -> "Batch":
        return Batch(self.images.clone(), self.targets.clone(), self.skipped)

    def copy_(self, other: "Batch") -> None:
        self.images.copy_(other.images)
        self.targets.copy_(other.targets)


def join(parts: list[Batch]) -> Batch:
    """One batch from the parts that `Dataset.parts` asked for."""
    if len(parts) == 1:
        return parts[0]
    images, targets, skipped = zip(*parts)
    size = len(images[0])
    rows = {k * size + row: name for k, part in enumerate(skipped) for row, name in part.items()}
    return Batch(torch.cat(images), torch.cat(targets), rows)
