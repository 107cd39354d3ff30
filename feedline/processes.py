"""Child processes, ranks and workers alike, that never outlive the program that started them."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, NoReturn

from feedline.censor import KNOWN, censor_output

# Under any other method, each worker would take seconds to import PyTorch again.
DEFAULT_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class Worker(multiprocessing.Process):
    """A loader's process. It ignores SIGTERM, since a rank needs its workers until it has saved."""

    def start(self) -> None:
        self.secrets = set(KNOWN)  # a spawned process gets them as a part of this object
        super().start()

    def run(self) -> None:
        if self.secrets:
            censor_output(self.secrets)
        super().run()

    @staticmethod
    def _Popen(process: BaseProcess) -> Any:
        Finalize(None, end_workers, exitpriority=0)  # a rank would not run an atexit hook in time
        method: Any = multiprocessing.get_context(WORKERS.start_method)
        return method.Process._Popen(process)

    def terminate(self) -> None:
        self.kill()


class WorkerContext(BaseContext):
    """A multiprocessing context for `Worker`s, which leaves the program's default one alone."""

    Process = Worker
    start_method = DEFAULT_START_METHOD

    def get_start_method(self, allow_none: bool = False) -> str:
        return self.start_method


WORKERS = WorkerContext()


def end_workers() -> None:
    """Kill the workers at exit. multiprocessing would send SIGTERM, and then wait for ever."""
    for child in multiprocessing.active_children():
        if isinstance(child, Worker):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a live DataLoader reports the death
            child.kill()


def exit_with_parent() -> None:
    """End this process when the one that started it ends, even by SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent is not None, "only for a process that multiprocessing started"

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, name="watch-parent", daemon=True).start()


def leave(status: int) -> NoReturn:
    """Exit at once. An orderly exit could wait for ever on a collective that a peer has left."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
