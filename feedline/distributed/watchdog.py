"""Ends a rank when another has died, or when the ones that it waits for make no progress.

NCCL's own watchdog does not see the collectives inside a CUDA graph, so a rank would wait for a
dead one for ever. Here each rank waits, in a thread, for a goodbye from the rank before it. A rank
that dies closes that connection instead, and the news goes round the ring.

One machine may copy or convert data for hours, so `world`'s collectives have no timeout. A rank
waits in them for as long as some rank is writing files.
"""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from feedline import world
from feedline.distributed.signals import Stopped
from feedline.errors import Diverged
from feedline.processes import leave

GRACE = 3  # seconds for the main thread to fail by itself, and to report a better cause
TICK, IDLE_TICKS = 30.0, 60  # seconds; and 30 minutes in all, as PyTorch's own timeout
PROGRESS_BYTES = 64 << 10  # in a tick. A rank that only waits writes far less


@contextmanager
def watched(store: dist.Store) -> Iterator[None]:
    """Make the other ranks exit with status 1 if any leaves this block by dying or failing."""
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
    done, world.Peers.group = threading.Event(), ring
    threading.Thread(target=watch_progress, args=(store, done), daemon=True).start()
    try:
        yield
    except (Stopped, Diverged):
        say_goodbye()
        raise
    finally:
        done.set()
        world.Peers.group = None
    say_goodbye()


def watch_progress(store: dist.Store, done: threading.Event) -> None:
    """End this rank if it has waited for long, and no rank has written to a file meanwhile."""
    written, seen, idle = bytes_written(), 0, 0
    while not done.wait(TICK):
        before, written = written, bytes_written()
        progress = int(abs(written - before) > PROGRESS_BYTES)
        if not (progress or is_waiting()):
            idle = 0
            continue
        with suppress(RuntimeError):  # the store's rank has died, which `watch` reports
            count = store.add("progress", progress)
            seen, idle = count, idle + 1 if count == seen else 0
        if idle >= IDLE_TICKS:
            print(
                f"Error: rank {world.rank()} has waited for the others, and for "
                f"{TICK * idle / 60:.0f} minutes none has made progress. Is a file system stuck?",
                file=sys.stderr,
            )
            leave(1)


def bytes_written() -> int:
    """Return the bytes that this rank and its workers have written so far."""
    total = 0
    for process in psutil.Process(), *psutil.Process().children():
        with suppress(psutil.Error, AttributeError):  # it has ended, or the system does not count
            total += process.io_counters().write_chars
    return total


def is_waiting() -> bool:
    """Return whether the main thread is in a collective that `world` has called."""
    top = sys._current_frames()[threading.main_thread().ident or 0]
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(top)]
    return modules[0] == dist.distributed_c10d.__name__ and world.__name__ in modules
