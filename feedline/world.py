"""Which rank this process is, and how it talks to the others.

A lone process has no process group and is rank 0 of 1. Everything here travels between CPUs over
gloo, so none of it waits for a GPU.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rank() -> int:
    """This rank's number among those on its machine."""
    return int(os.environ["LOCAL_RANK"]) if dist.is_initialized() else 0


def local_size() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values: list[Any] = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def from_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone, and give every rank the result."""
    results: list[Any] = [function() if rank() == 0 else None]
    if size() > 1:
        dist.broadcast_object_list(results, src=0)
    return results[0]


def largest(value: int) -> int:
    """The largest of the ranks' values. Cheap enough to call at every step."""
    values = torch.tensor(value)
    if size() > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return int(values)
