"""Once a batch has been replayed, the script's weights are spoilt, and it must not save them."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

LOGS = ".log", ".txt", ".csv", ".json", ".jsonl", ".yaml", ".lock"
DEVICES = "/dev/", "/proc/"
SCRATCH = "__pycache__", "events.out.tfevents", "torchinductor", "/.triton/"
REMOVALS = "os.remove", "os.rename", "shutil.rmtree"  # as scripts rotate their checkpoints
local = threading.local()


@contextmanager
def own_writing() -> Iterator[None]:
    before, local.allowed = getattr(local, "allowed", False), True
    try:
        yield
    finally:
        local.allowed = before


def forbid_saving(conclude: Callable[[], None]) -> None:
    """Call `conclude`, which never returns, before anything but a log is written or removed."""
    process, sockets = os.getpid(), os.path.join(tempfile.gettempdir(), "pymp-")

    def stop(*_: Any, **__: Any) -> None:
        local.allowed = True
        conclude()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in REMOVALS
        if not changes or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path = os.fsdecode(arguments[0])
        harmless = path.endswith(LOGS) or path.startswith((*DEVICES, sockets))
        harmless |= any(part in path for part in SCRATCH)
        if not harmless and os.getpid() == process and not getattr(local, "allowed", False):
            stop()

    sys.addaudithook(audit)
    # These write from C++ or Rust, where the hook cannot see them.
    torch._C.PyTorchFileWriter = stop  # type: ignore[assignment,misc]
    for module in "safetensors", "safetensors.torch":
        if module in sys.modules:
            vars(sys.modules[module])["serialize_file"] = stop
