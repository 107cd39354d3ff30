"""Ends a rank when another has died.

NCCL's own watchdog does not see the collectives inside a CUDA graph, so a rank would wait for a
dead one for ever. Here each rank waits, in a thread, for a goodbye from the rank before it. A rank
that dies closes that connection instead, and the news goes round the ring.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from feedline import world
from feedline.errors import Diverged
from feedline.launch.signals import Stopped
from feedline.processes import leave

GRACE = 3  # seconds for the main thread to fail by itself, and to report a better cause


@contextmanager
def watched() -> Iterator[None]:
    """If any rank leaves this block by dying or failing, the others exit with status 1."""
    if world.size() == 1:
        yield
        return
    ring: Any = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
    rank, size = world.rank(), world.size()
    before, after = (rank - 1) % size, (rank + 1) % size

    def watch() -> None:
        try:
            dist.recv(torch.zeros(1), before, ring)
        except RuntimeError:
            time.sleep(GRACE)
            print(f"Error: rank {before} has died, so rank {rank} ends too.", file=sys.stderr)
            leave(1)

    def say_goodbye() -> None:
        with suppress(RuntimeError):  # that rank has left already
            dist.send(torch.zeros(1), after, ring)
        watcher.join()

    watcher = threading.Thread(target=watch, name="watch-peer", daemon=True)
    watcher.start()
    try:
        yield
    except (Stopped, Diverged):
        say_goodbye()
        raise
    say_goodbye()
