"""How a child process, a rank or a worker, avoids outliving the run."""

import multiprocessing
import os
import sys
import threading
from typing import NoReturn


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
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
