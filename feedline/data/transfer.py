"""Moves tensors from a worker to its rank, and on to the device without making the host wait."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.cuda import Event
from torch.utils._pytree import tree_leaves, tree_map_only

ALIGNMENT = 8  # bytes, which suits every type


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device, through pinned memory, and do not wait for it."""
    # Pinned buffers come from PyTorch's caching allocator, which does not hand one out again until
    # the copies from it have ended. So there is no ring of buffers to manage anywhere.
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def all_to_device(arrays: list[np.ndarray], device: torch.device) -> Sequence[Tensor]:
    """Queue one copy for many small arrays of one type, and return a view of it for each."""
    if len({array.shape[1:] for array in arrays}) == 1 and all(array.ndim for array in arrays):
        rows = to_device(torch.from_numpy(np.concatenate(arrays)), device)
        return rows.split(list(map(len, arrays)))  # the usual case, and one call for all the views
    flat = all_to_device([array.ravel() for array in arrays], device)
    return [values.view(array.shape) for values, array in zip(flat, arrays)]


def wait_for_stream(device: torch.device) -> None:
    """Sleep until the current stream has done its work. `Stream.synchronize` would spin a core."""
    if caught_up := latest_event(device):
        caught_up.synchronize()


def latest_event(device: torch.device) -> Event | None:
    """Record an event behind all that the current stream has queued. The next call moves it on."""
    if device.type != "cuda":
        return None
    stream = torch.cuda.current_stream()
    return stream.record_event(event_of(stream))


@cache  # making an event locks the whole driver, which takes milliseconds while nvJPEG is busy
def event_of(_stream: torch.cuda.Stream) -> Event:
    """Return the one event that is kept for this stream."""
    event = Event(blocking=True)
    event.record()  # PyTorch makes it only now
    return event


def block_to_send(length: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a tensor. In a worker it is in shared memory, and so is sent without a copy."""
    if torch.utils.data.get_worker_info() is None:
        return torch.empty(length, dtype=dtype)
    # As default_collate does. The public share_memory_() would copy it first.
    storage = torch.UntypedStorage._new_shared(length * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage)


def in_one_block(nested: Any) -> Any:
    """Copy all the tensors in some lists and dicts into one `block_to_send`."""
    tensors = [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]
    if not tensors:
        return nested
    sizes = [ALIGNMENT * math.ceil(tensor.nbytes / ALIGNMENT) for tensor in tensors]
    places = iter(block_to_send(sum(sizes), torch.uint8).split(sizes))

    def move(tensor: Tensor) -> Tensor:
        return next(places)[: tensor.nbytes].view(tensor.dtype).view_as(tensor).copy_(tensor)

    return tree_map_only(Tensor, move, nested)
