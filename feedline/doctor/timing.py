"""Times the script's steps, its copies to the GPU, and its waits for the GPU.

Steps are timed on the GPU's clock, since the host may be several steps ahead of it. Waiting for the
GPU after each step would be simpler, but the next step could then not be queued while this one
runs, and the script would seem slower than it is.
"""

import os
import site
import time
import traceback
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

COPIES = "to", "cuda"
READS = "item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__format__"
LIBRARIES = *site.getsitepackages(), site.getusersitepackages(), os.path.dirname(__file__)


class Moment:
    """A moment on the host, and the later one at which the GPU has done all queued up to it."""

    def __init__(self) -> None:
        self.time = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if torch.cuda.is_initialized() else None
        if self.event:
            self.event.record()

    def lag_since(self, earlier: "Moment") -> float:
        """Return the seconds by which the GPU has fallen further behind, or caught up if < 0."""
        if not (self.event and earlier.event and self.event.device == earlier.event.device):
            return 0
        earlier.event.synchronize()
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000 - (self.time - earlier.time)


class Step(NamedTuple):
    """One training step, with the host's seconds."""

    wait: float  # for its batch
    rest: float
    is_first: bool  # of its epoch
    began: Moment
    ended: Moment


def mean_seconds(steps: list[Step]) -> float:
    """Return the mean time of these steps. It waits until the GPU has ended them too."""
    return fmean(step.wait + step.rest + step.ended.lag_since(step.began) for step in steps)


def settled_seconds(steps: list[Step]) -> float:
    """Return the mean of the later half. Before that, workers are still filling their queues."""
    later = steps[len(steps) // 2 :]
    return mean_seconds([step for step in later if not step.is_first] or later)


def line_of_the_script() -> str:
    """Return FILE:LINE of the innermost call that is not in a library, such as Lightning."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    own = (each for each in frames if not each[0].startswith(LIBRARIES))
    return "{}:{}".format(*next(own, frames[-1]))


def time_transfers(found: dict[str, Any]) -> Callable[[], Any]:
    """Patch Tensor to time copies and waits into `found`. Return the function that undoes this."""

    def note(kind: str, seconds: float, **facts: bool) -> None:
        place = line_of_the_script()
        new = {"kind": kind, "place": place, "seconds": 0, **facts}
        found.setdefault(f"{kind} {place}", new)["seconds"] += seconds

    def copying(method: Any) -> Any:
        def timed(tensor: Tensor, *args: Any, **options: Any) -> Any:
            if tensor.is_cuda:
                return method(tensor, *args, **options)
            torch.cuda.synchronize()
            began, moved = time.perf_counter(), method(tensor, *args, **options)
            if moved.is_cuda:
                torch.cuda.synchronize()
                seconds = time.perf_counter() - began
                blocking = not options.get("non_blocking") and not any(a is True for a in args)
                note("copy", seconds, pinned=tensor.is_pinned(), blocking=blocking)
            return moved

        return timed

    def reading(method: Any) -> Any:
        def timed(tensor: Tensor, *args: Any, **options: Any) -> Any:
            began, value = time.perf_counter(), method(tensor, *args, **options)
            if tensor.is_cuda:
                note("wait", time.perf_counter() - began)
            return value

        return timed

    return wrap_methods(dict.fromkeys(COPIES, copying) | dict.fromkeys(READS, reading))


def unblock() -> Callable[[], Any]:
    """Patch Tensor so that pinned copies do not block. Return the function that undoes this."""

    def unblocked(method: Any) -> Any:
        def copy(tensor: Tensor, *args: Any, **options: Any) -> Any:
            if tensor.is_cpu and tensor.is_pinned() and bool not in map(type, args):
                options["non_blocking"] = True
            return method(tensor, *args, **options)

        return copy

    return wrap_methods(dict.fromkeys(COPIES, unblocked))


def wrap_methods(wrappers: dict[str, Any]) -> Callable[[], Any]:
    """Wrap these methods of Tensor. Return the function that gives it its own back."""
    wrapped = {name: wrap(getattr(Tensor, name)) for name, wrap in wrappers.items()}
    (patcher := patch.multiple(Tensor, **wrapped)).start()
    return patcher.stop
