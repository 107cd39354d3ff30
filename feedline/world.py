"""Which rank this process is, and how it talks to the others.

A single, plain process has no process group, and is rank 0 of 1. Everything here travels between
CPUs over gloo, so none of it waits for a GPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
ALONE = ContextVar("alone", default=False)


class Peers:
    on_machine: Sequence[int] = ()  # the ranks there. distributed/cluster.py asks them
    group: Any = None  # one with no timeout. distributed/watchdog.py decides when to stop waiting


@contextmanager
def alone() -> Iterator[None]:
    """Act as rank 0 of 1 in this block, and so wait for no other rank."""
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


def local_ranks() -> Sequence[int]:
    """Return the ranks on this machine, which a scheduler need not number consecutively."""
    return Peers.on_machine if in_group() and Peers.on_machine else [rank()]


def local_rank() -> int:
    return local_ranks().index(rank())


def local_size() -> int:
    return len(local_ranks())


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order, on every rank."""
    values: list[Any] = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, Peers.group)
    return values


def from_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone, and give every rank the result."""
    results: list[Any] = [function() if rank() == 0 else None]
    if size() > 1:
        dist.broadcast_object_list(results, 0, Peers.group)
    return results[0]


def largest(value: int) -> int:
    """Return the largest of the ranks' values. It is cheap enough for every step."""
    values = torch.tensor(value)
    if size() > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return int(values)
