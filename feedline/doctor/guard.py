"""Once a batch has been replayed, the script's weights are spoilt, and it must not save them.

Any of its processes may be the one that saves, so they all share two marks in the doctor's folder.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.data import get_worker_info

LOGS = ".log", ".txt", ".csv", ".json", ".jsonl", ".yaml", ".lock"
DEVICES = "/dev/", "/proc/"
SCRATCH = "__pycache__", "events.out.tfevents", "torchinductor", "/.triton/"
REMOVALS = "os.remove", "os.rename", "shutil.rmtree"  # as scripts rotate their checkpoints
local = threading.local()


class Guard:
    def __init__(self, folder: Path) -> None:
        self.folder, self.spoilt, self.saving = folder, folder / "spoilt", folder / "saving"
        self.harmless = *DEVICES, str(folder), os.path.join(tempfile.gettempdir(), "pymp-")
        self.process: int | None = None  # this one, once it replays
        self.conclude: Callable[[], Any] = lambda: None

    def install(self) -> None:
        sys.addaudithook(self.audit)
        watch_compiled_writers(self.before_saving)

    def forbid_saving(self, conclude: Callable[[], Any]) -> None:
        """From now on, a save in any process leads to `conclude` here, and never goes ahead."""
        self.process, self.conclude = os.getpid(), conclude
        self.spoilt.touch()
        threading.Thread(target=self.await_others, daemon=True).start()

    def await_others(self) -> None:
        while not self.saving.exists():
            time.sleep(0.1)
        self.stop()

    def stop(self) -> None:
        local.concluding = True
        self.conclude()

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in REMOVALS
        if not changes or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path = os.fsdecode(arguments[0])
        harmless = path.endswith(LOGS) or path.startswith(self.harmless)
        if not harmless and not any(part in path for part in SCRATCH):
            self.before_saving()

    def before_saving(self) -> None:
        # A data set may keep a cache of its own, in a worker or while `conclude` profiles it.
        if get_worker_info() or hasattr(local, "concluding") or not self.spoilt.exists():
            return
        if os.getpid() == self.process:
            self.stop()
        self.saving.touch()
        wait_for_the_end(self.folder)


def watch_compiled_writers(before: Callable[[], None]) -> None:
    """torch.save and safetensors write from C++ and Rust, where an audit hook cannot see them."""

    class Writer(torch._C.PyTorchFileWriter):
        def __init__(self, *args: Any, **options: Any) -> None:
            before()
            super().__init__(*args, **options)

    torch._C.PyTorchFileWriter = Writer  # type: ignore[misc]
    with suppress(ImportError):
        serialize = import_module("safetensors").serialize_file  # now: the script may do so later

        def serialize_file(*args: Any, **options: Any) -> Any:
            before()
            return serialize(*args, **options)

        for name in [name for name in sys.modules if name.startswith("safetensors")]:
            vars(sys.modules[name])["serialize_file"] = serialize_file


def wait_for_the_end(folder: Path) -> NoReturn:
    """To be killed. No more of the script runs, not even its `finally` blocks."""
    while folder.exists():
        time.sleep(1)
    os._exit(1)  # the doctor has gone
