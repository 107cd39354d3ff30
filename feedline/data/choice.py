"""The rule behind loader=auto. It estimates from sizes alone, and times nothing."""

from importlib.util import find_spec

import torch

from feedline import machine
from feedline.data import loaders
from feedline.data.dataset import Dataset
from feedline.data.images.encoded import COSTS, PROGRESSIVE, shares_of_kinds
from feedline.data.sources.index import Files

CACHE_SHARE = 0.25  # of a rank's part of the free host memory
SMALL = 2 * 10**9  # bytes. A cache of this size costs too little to weigh
# These four are an H100's or an H200's. They need only be right in proportion to each other.
DECODE_SECONDS = 1.2e-10  # for a byte of a baseline JPEG's pixels, beside training
FILE_SECONDS = 4e-5  # at least, to read and decode a file, however small
FILL_SECONDS = 1.7e-10  # for a byte that is written to a cache
STEP_SECONDS = 1e-16  # for a pixel of a crop, and a weight of the model


def cache_room(ranks_on_machine: int) -> float:
    """Return the bytes that a rank's cache may take unasked."""
    return CACHE_SHARE * machine.free_memory() / ranks_on_machine


def choose_strategy(dataset: Dataset, device: torch.device, room: float) -> str:
    """Name a cache if all the decoded images fit in `room` bytes, or else the fastest decoder."""
    names = []
    # Only plain files: any other source may give a new image each time that it is read.
    is_plain = isinstance(source := dataset.info.source, Files) and not source.needs_seeding
    if is_plain and not dataset.info.is_random and dataset.total_bytes <= room:
        names.append("cached")
    if device.type == "cuda":
        names.append("gpu_decode")
    # A fork may have deleted either.
    return next((name for name in names if find_spec(f"{loaders.__name__}.{name}")), "pinned")


def cache_repays(dataset: Dataset, device: torch.device, weights: int, epochs: float) -> bool:
    """Return whether later epochs would wait for the decoders longer than a cache takes to fill.

    `weights` counts the model's. A large model on large crops leaves the decoders time to spare.
    """
    if device.type != "cuda" or dataset.total_bytes <= SMALL:
        return True
    from feedline.data.images import nvjpeg  # here: a run on the CPU has no use for it

    cost = shares_of_kinds(dataset.info) @ COSTS
    if nvjpeg.ENGINES not in nvjpeg.backends(device):
        cost = max(cost, COSTS[PROGRESSIVE])
    decode = max(DECODE_SECONDS * cost * dataset.full_bytes, FILE_SECONDS)
    step = STEP_SECONDS * weights * min(map(dataset.pixels_at, [None, *dataset.sizes.values()]))
    return (epochs - 1) * (decode - step) > FILL_SECONDS * dataset.decoded_bytes
