"""Which rank this process is, and how it talks to the others.

A single, plain process has no process group, and is rank 0 of 1. Everything here travels between
CPUs over gloo, so none of it waits for a GPU.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
ALONE = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Act as rank 0 of 1. feedline.Loader does, to stay out of its caller's process group."""
    token = ALONE.set(True)
    try:
        yield
    finally:
        ALONE.reset(token)


def in_group() -> bool:
    return dist.is_initialized() and not ALONE.get()


def rank() -> int:
    return dist.get_rank() if in_group() else 0


def size() -> int:
    return dist.get_world_size() if in_group() else 1


def local_rank() -> int:
    """This rank's number among those on its machine."""
    return int(os.environ["LOCAL_RANK"]) if local_size() > 1 else 0


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if in_group() else 1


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
