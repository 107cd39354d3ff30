"""What both kinds of graph need: a look at one eager run, the recording, and a pace for replays.

The look comes first, because a recording that fails leaves CUDA in a bad state, and one that misses
some Python trains the wrong model without a word.
"""

import pickle
import random
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from feedline.errors import UserError, message_of
from feedline.training.acceleration import GRAPHS

LEAD = 3  # replays that the host may be ahead. A queued step's batch takes up GPU memory


@contextmanager
def host_effects(harmless: str = "") -> Iterator[list[str]]:
    """After the block, the list describes each thing that it did on the host and a graph cannot.

    Reads from the GPU in the file `harmless` do not count.
    """
    effects: list[str] = []
    before, mode = generators(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            yield effects
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught:
        if "called a synchronizing" in str(warning.message) and warning.filename != harmless:
            place = f"{warning.filename}:{warning.lineno}"
            effects.append(f"it reads from the GPU, as .item() does, at {place}")
    effects += [f"it draws {name}" for name, state in generators().items() if state != before[name]]


def generators() -> dict[str, Any]:
    return {
        "Python's random numbers": random.getstate(),
        "NumPy's random numbers": pickle.dumps(np.random.get_state()),
        "the CPU's random numbers": torch.get_rng_state().tolist(),
    }


@contextmanager
def recording(stream: torch.cuda.Stream, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """The block's Python runs, but its kernels do not until the graph is replayed."""
    graph = torch.cuda.CUDAGraph()
    try:  # "thread_local" lets the loader's threads go on using CUDA meanwhile
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield graph
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = message_of(error).splitlines()[0]
        raise UserError(
            f"Recording a CUDA graph failed. {reason}\nUse cuda_graph=false."
        ) from error
    GRAPHS.add(graph)


class Pace:
    """Keeps the host at most LEAD replays ahead of the GPU. It sleeps while it waits."""

    def __init__(self) -> None:
        self.events = deque(torch.cuda.Event(blocking=True) for _ in range(LEAD))

    def wait(self) -> None:
        self.events.rotate()
        self.events[0].synchronize()
        self.events[0].record()
