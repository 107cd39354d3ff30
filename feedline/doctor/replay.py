"""Stands in for the script's loader, at no cost."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


class Replay:
    """One batch, without end."""

    def __init__(self, batch: Any) -> None:
        self.batch = tree_map(lambda leaf: leaf, batch)  # the script may alter its containers
        self.versions = self.versions_now()

    def versions_now(self) -> list[int]:
        tensors = (leaf for leaf in tree_leaves(self.batch) if isinstance(leaf, Tensor))
        return [each._version for each in tensors if not each.is_inference()]  # those have none

    def __iter__(self) -> Iterator[Any]:
        """Copying takes time, so tensors are copied only if the script changes them in place."""
        changed = self.versions_now() != self.versions

        def fresh(x: Tensor) -> Tensor:
            return torch.empty_like(x, pin_memory=x.is_pinned()).copy_(x) if changed else x

        while True:
            yield tree_map_only(Tensor, fresh, self.batch)
