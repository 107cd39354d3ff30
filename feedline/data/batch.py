"""A batch of named tensors, which is what every loader yields."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from feedline.errors import UserError

Target = Any  # of a source's pair: a class number, or float32 [K] for regression


class PerSample(list[Any]):
    """A field that is not stacked, such as text. A plain list in a batch has views, not samples."""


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
        if isinstance(value := self.as_dict()[name], UserError):  # see `without_lists`
            raise value
        return value

    def as_dict(self) -> dict[str, Any]:
        """Return every field by its name, "image" and "target" included."""
        named = {"image": self.images, "target": self.targets} | self.fields
        return {name: value for name, value in named.items() if value is not None}

    def tensors(self) -> list[Tensor]:
        leaves = tree_leaves(self.as_dict())
        entries = chain.from_iterable(v if isinstance(v, PerSample) else [v] for v in leaves)
        return [entry for entry in entries if isinstance(entry, Tensor)]

    @property
    def size(self) -> int:
        return next(len(v) for v in tree_leaves(self.as_dict()) if not isinstance(v, UserError))

    def map_fields(self, change: Callable[[Any], Any]) -> "Batch":
        """Apply `change` to each stacked tensor and each `PerSample`, in every view."""

        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, Tensor | PerSample) else value

        parts = tree_map(changed, (self.images, self.targets, self.fields))
        return Batch(parts[0], parts[1], self.skipped, parts[2])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a batch in which `change` has been applied to every tensor, in lists too."""

        def changed(value: Any) -> Any:
            if isinstance(value, PerSample):
                return PerSample(change(v) if isinstance(v, Tensor) else v for v in value)
            return change(value)

        return self.map_fields(changed)

    def take(self, rows: slice | list[int]) -> "Batch":
        """Return a batch of these rows, none of which counts as skipped."""

        def taken(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value[rows]
            return PerSample(value[rows] if isinstance(rows, slice) else (value[k] for k in rows))

        return replace(self.map_fields(taken), skipped={})

    def without_lists(self, refusal: Callable[[str], UserError]) -> "Batch":
        """Return a batch that raises `refusal(name)` if it is asked for a field that is a list."""
        lists = [k for k, v in self.fields.items() if isinstance(tree_leaves(v)[0], PerSample)]
        return replace(self, fields=self.fields | {name: refusal(name) for name in lists})

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """Copy it into pinned memory. A DataLoader with pin_memory=True calls this."""
        return self.map(Tensor.pin_memory)

    def clone(self) -> "Batch":
        return self.map(Tensor.clone)

    def copy_(self, other: "Batch", non_blocking: bool = False) -> None:
        """Copy the tensors of another batch into its own. Any text stays as it is."""
        for own, new in zip(self.tensors(), other.tensors()):
            own.copy_(new, non_blocking)

    def chunks(self, count: int) -> Iterator["Batch"]:
        """Yield its rows in `count` parts, or in fewer if it is too short."""
        if count == 1:
            yield self
            return
        length = math.ceil(self.size / count)
        for start in range(0, self.size, length):
            yield self.take(slice(start, start + length))
