"""A batch of named tensors, which is what every loader yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Target = Any  # of a source's pair: a class number, or float32 [K] for regression


@dataclass(frozen=True)
class Batch:
    images: Any  # float32 [N, C, H, W], normalised. With several views, a list of those
    targets: Any  # int64 [N], or float32 [N, K] for regression. Either is None if the data has none
    skipped: dict[int, str]  # by row: the bad file in whose place the row has a fallback sample
    fields: dict[str, Any] = field(default_factory=dict)  # "mask", and any others

    @staticmethod
    def of(fields: dict[str, Any], skipped: dict[int, str]) -> "Batch":
        """Make a batch from its fields by name. Every loader's then has them in the same order."""
        others = {name: fields[name] for name in sorted(fields.keys() - {"image", "target"})}
        return Batch(fields.get("image"), fields.get("target"), skipped, others)

    def __getitem__(self, name: str) -> Any:
        return self.as_dict()[name]

    def as_dict(self) -> dict[str, Any]:
        """Return every field by its name, "image" and "target" included."""
        named = {"image": self.images, "target": self.targets} | self.fields
        return {name: value for name, value in named.items() if value is not None}

    def tensors(self) -> list[Tensor]:
        return tree_leaves(self.as_dict())

    @property
    def size(self) -> int:
        return len(self.tensors()[0])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a batch in which `change` has been applied to every tensor."""
        parts = tree_map_only(Tensor, change, (self.images, self.targets, self.fields))
        return Batch(parts[0], parts[1], self.skipped, parts[2])

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """Copy it into pinned memory. A DataLoader with pin_memory=True calls this."""
        return self.map(Tensor.pin_memory)

    def clone(self) -> "Batch":
        return self.map(Tensor.clone)

    def copy_(self, other: "Batch", non_blocking: bool = False) -> None:
        for own, new in zip(self.tensors(), other.tensors()):
            own.copy_(new, non_blocking)

    def chunks(self, count: int) -> Iterator["Batch"]:
        """Yield its rows in `count` parts, or in fewer if it is too short."""
        if count == 1:
            yield self
            return
        for number in range(len(self.tensors()[0].chunk(count))):
            part = self.map(lambda tensor: tensor.chunk(count)[number])  # noqa: B023
            yield replace(part, skipped={})
