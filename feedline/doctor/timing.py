"""Times the script's steps, its copies to the GPU, and its waits for the GPU.

Steps are timed on the GPU's clock, since the host may be several steps ahead of it. Waiting for the
GPU after each step would be simpler, but the next step could then not be queued while this one
runs, and the script would seem slower than it is.
"""

import os
import site
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

Step = tuple[float, float, int]  # its wait for the batch, the rest, and its place in the epoch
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

    def gpu_has_reached(self) -> bool:
        return not self.event or self.event.query()

    def lag_since(self, earlier: "Moment") -> float:
        """Return the seconds by which the GPU has fallen further behind, or caught up if < 0."""
        if not (self.event and earlier.event and self.event.device == earlier.event.device):
            return 0
        earlier.event.synchronize()
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000 - (self.time - earlier.time)


class StepTimes:
    """The times of one phase's steps, each complete once the GPU has ended it too."""

    def __init__(self) -> None:
        self.ended: list[Step] = []
        self.queued: deque[tuple[Step, Moment, Moment]] = deque()

    def add(self, on_the_host: Step, began: Moment) -> None:
        self.queued.append((on_the_host, began, Moment()))
        self.collect(wait=False)

    def collect(self, wait: bool) -> None:
        """Note the steps that the GPU has ended too. With `wait`, that is all of them."""
        while self.queued and (wait or self.queued[0][2].gpu_has_reached()):
            (waited, rest, place), began, ended = self.queued.popleft()
            self.ended.append((waited, rest + ended.lag_since(began), place))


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
