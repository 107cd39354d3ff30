"""Which loader suits the data and the device: loader=auto, and feedline.Loader's default."""

from importlib.util import find_spec

import torch

from feedline import memory
from feedline.data.dataset import Dataset
from feedline.data.sources.index import Files

CACHE_SHARE = 0.25  # of a rank's part of the free host memory


def cache_room(ranks_on_machine: int) -> float:
    """The bytes that a rank's cache may take unasked."""
    return CACHE_SHARE * memory.free_memory() / ranks_on_machine


def suited(dataset: Dataset, device: torch.device, room: float) -> str:
    """A cache if all the decoded images fit in `room` bytes, or else the fastest decoder."""
    # Only plain files: any other source may give a new image each time that it is read.
    fits = isinstance(dataset.survey.source, Files) and dataset.total_bytes <= room
    names = ["cached"] * (fits and not dataset.survey.is_random) + ["gpu_decode"] * (
        device.type == "cuda"
    )
    # A fork may have deleted either.
    return next((name for name in names if find_spec(f"{__package__}.loaders.{name}")), "pinned")
