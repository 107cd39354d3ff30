"""Faster ways to run a step: compiled code, and two kinds of CUDA graph. This is what they share.

A CUDA graph needs a look at one eager run, the recording, and a pace. The look comes first, because
a recording that fails leaves CUDA in a bad state, and one that misses some Python trains the wrong
model without a word.
"""

import operator
import pickle
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from feedline.errors import UserError, message_of

EAGER_RUNS = 2  # before a recording: cuDNN searches in the first, and the second is inspected
DDP_TIMED_STEPS = 10  # DDP times its first steps, and waits for the GPU in each
GRAPHS: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # all that have been recorded
LIBRARIES = (
    *("torch.", "timm.", "torchvision.", "segmentation_models_pytorch."),
    *("feedline.layers.", "builtins."),
)
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
LEAD = 3  # replays that the host may be ahead. A queued step's batch takes up GPU memory


class NewForward:
    """Takes the place of a module's `forward`, which it keeps as `__wrapped__`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__: Callable[..., Any] = module.forward

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the module, such as a moving average, or its pickle, the original."""
        return operator.getitem, ([self.__wrapped__], 0)


@contextmanager
def host_effects(harmless: str = "") -> Iterator[list[str]]:
    """Yield a list that will describe what the block did on the host, which a graph cannot do.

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
    """Return the state of each random generator on the host."""
    return {
        "Python's random numbers": random.getstate(),
        "NumPy's random numbers": pickle.dumps(np.random.get_state()),
        "the CPU's random numbers": torch.get_rng_state().tolist(),
    }


@contextmanager
def recording(stream: torch.cuda.Stream, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """Record the block as a graph. Its Python runs, but its kernels wait for a replay."""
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


def warm_up_steps(device: torch.device) -> int:
    """Return how many first steps are slow, as cuDNN searches and any graph is recorded."""
    if device.type != "cuda":
        return 1
    return EAGER_RUNS + DDP_TIMED_STEPS * torch.distributed.is_initialized() + 1


def release_graphs() -> None:
    """Free all graphs. NCCL will not shut down while one holds its collectives."""
    for graph in GRAPHS:
        torch.cuda.synchronize()
        graph.reset()
    GRAPHS.clear()


def own_code_in(network: nn.Module) -> str | None:
    """Return the name of a class or function in the network that is not a library's, or None."""
    for module in network.modules():
        for code in type(module), type(module).forward, *filter(callable, vars(module).values()):
            while isinstance(code, partial | NewForward):
                code = code.func if isinstance(code, partial) else code.__wrapped__
            if not f"{getattr(code, '__module__', None) or 'torch'}.".startswith(LIBRARIES):
                return getattr(code, "__name__", type(code).__name__)
    return None


def hooked(network: nn.Module) -> bool:
    """Return whether any hook runs in the network's passes."""
    everywhere = (getattr(nn.modules.module, f"_global{hooks}") for hooks in HOOKS)
    return any(everywhere) or any(vars(m)[hooks] for m in network.modules() for hooks in HOOKS)
