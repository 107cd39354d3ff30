"""Times the script's copies to the GPU, and its waits for the GPU, by file and line."""

import os
import site
import time
import traceback
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

COPIES = "to", "cuda"
READS = "item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__format__"
LIBRARIES = *site.getsitepackages(), site.getusersitepackages(), os.path.dirname(__file__)


def line_of_the_script() -> str:
    """The innermost call that is not in a library, such as tqdm or Lightning."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    own = (each for each in frames if not each[0].startswith(LIBRARIES))
    return "{}:{}".format(*next(own, frames[-1]))


def time_transfers(found: dict[str, Any]) -> Callable[[], Any]:
    """Fill `found` until the function that this returns is called."""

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
    """Copies from pinned memory do not block, until the function that this returns is called."""

    def unblocked(method: Any) -> Any:
        def copy(tensor: Tensor, *args: Any, **options: Any) -> Any:
            if tensor.is_cpu and tensor.is_pinned() and bool not in map(type, args):
                options["non_blocking"] = True
            return method(tensor, *args, **options)

        return copy

    return wrap_methods(dict.fromkeys(COPIES, unblocked))


def wrap_methods(wrappers: dict[str, Any]) -> Callable[[], Any]:
    """Returns the function that gives Tensor its own methods back."""
    wrapped = {name: wrap(getattr(Tensor, name)) for name, wrap in wrappers.items()}
    (patcher := patch.multiple(Tensor, **wrapped)).start()
    return patcher.stop
