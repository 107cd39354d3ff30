"""Takes one eager step, and looks for what a CUDA graph would get wrong.

This comes before recording, because a recording that fails leaves CUDA in a bad state, and one
that misses the step's Python trains the wrong model without a word.
"""

import pickle
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feedline.training.learner import Learner, Step
from feedline.training.rehearsal import rehearsal

# SyncBatchNorm reads from the GPU here, but leaves that out while it is being recorded.
HARMLESS_WAIT = torch.nn.modules._functions.__file__  # type: ignore[attr-defined]


def obstacle(learner: Learner, train_step: Step, python_may_change: bool) -> str | None:
    """Why the step cannot be replayed, if it cannot."""
    with rehearsal(learner) as batch:
        learner.begin_step(1)  # the step begins by seeding in the same way
        before = python_state(learner.module)
        with host_waits() as waits:
            train_step(learner, batch, 1)
        after = python_state(learner.module)
    if waits:
        return f"it reads from the GPU, as .item() does, at {waits[0]}"
    changed = [name for name in after if after[name] != before.get(name)]
    if changed and not python_may_change:
        return f"it changes {changed[0]}, which a replay would not do"
    return None


@contextmanager
def host_waits() -> Iterator[list[str]]:
    """After the block, the list has the file and line of each wait for the GPU inside it."""
    places: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for warning in caught:
        if "called a synchronizing" in str(warning.message) and warning.filename != HARMLESS_WAIT:
            places.append(f"{warning.filename}:{warning.lineno}")


def python_state(network: nn.Module) -> dict[str, Any]:
    """What lives on the host, by name: random generators, and the modules' plain attributes."""
    state: dict[str, Any] = {
        "the state of Python's random numbers": random.getstate(),
        "the state of NumPy's random numbers": pickle.dumps(np.random.get_state()),
        "the state of the CPU's random numbers": torch.get_rng_state().tolist(),
    }
    for path, module in network.named_modules(prefix="model"):
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            if isinstance(value, Tensor):  # a graph can change one on the GPU, but only in place
                state[f"{path}.{name}"] = value.data_ptr(), value.is_cuda or value._version
            elif isinstance(value, int | float | str):
                state[f"{path}.{name}"] = repr(value)
    return state
