"""stall_timeout: ends a rank that waits in vain, and prints where each of its threads is.

A stall is a wait for a batch, or a time in which some rank waits for the others and none works.
Threads watch for it, so it is seen while a collective hangs, inside a CUDA graph too. They count
their own ticks, not the clock's, so a run that is suspended as a whole is not ended.
"""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from weakref import WeakSet

import torch
import torch.distributed as dist

from feedline import world
from feedline.processes import leave

TICK = 0.5  # seconds
GRACE = 2  # seconds for the other ranks to print their stacks too
LOOKS = 10  # at the ranks' main threads, in each stall_timeout
BUSY = 0.05  # of a core. A process that only waits uses far less
COLLECTIVES = "torch.distributed", "torch.nn.parallel", "torch.autograd"  # DDP waits in backward
SLOW_BY_NATURE = {  # the modules of the compiler, the debugger and a save
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx"),
    *("bdb", "feedline.checkpoints.storage"),
}
TIMERS: WeakSet["StallTimer"] = WeakSet()


class StallTimer:
    """Watches the thread that creates it, until `close`. Each rank has its own."""

    def __init__(self, timeout: float | None) -> None:
        self.idle, self.batches, self.wants_batch, self.rank = 0.0, 0, False, world.rank()
        self.done, self.main = threading.Event(), threading.get_ident()
        group = dist.group.WORLD if world.size() > 1 else None
        self.store = group.get_group_store() if group else dist.HashStore()
        # Two threads, since the store may be on the very rank that has stopped.
        self.threads = [
            threading.Thread(target=target, args=[timeout], name="stall", daemon=True)
            for target in ((self.count_down, self.look_for_work) if timeout else ())
        ]
        for thread in self.threads:
            thread.start()
        TIMERS.add(self)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block as a wait for a batch, however busy the loader is."""
        self.idle, self.wants_batch = 0.0, True
        try:
            yield
        finally:
            self.wants_batch = False
            self.reset()

    def reset(self) -> None:
        """Note that a batch has arrived."""
        self.idle, self.batches = 0.0, self.batches + 1

    def close(self) -> None:
        self.done.set()
        for thread in self.threads:
            thread.join(GRACE)

    def count_down(self, timeout: float) -> None:
        """End the process once nothing has set `idle` back for `timeout` seconds."""
        while not self.done.wait(TICK):
            self.idle += TICK
            if self.idle > timeout:
                message = f"Error: rank {self.rank} got no batch for stall_timeout={timeout:g} s."
                print(message, "Its threads are at:", file=sys.stderr, flush=True)
                faulthandler.dump_traceback(2)
                time.sleep(GRACE)
                leave(1)

    def look_for_work(self, timeout: float) -> None:
        """Tell the ranks what this one does, and set `idle` back while any works or none waits."""
        place, cpu_seconds, all_work, all_waits = None, time.process_time(), 0, 0
        while not self.done.wait(timeout / LOOKS) and (top := sys._current_frames().get(self.main)):
            last_place, place = place, (self.batches, top.f_code, top.f_lasti)
            last_cpu_seconds, cpu_seconds = cpu_seconds, time.process_time()
            # Any line may wait for a GPU, and keeps a core busy while it does.
            on_gpu = torch.cuda.is_initialized()
            computes = not on_gpu and cpu_seconds - last_cpu_seconds > BUSY * timeout / LOOKS
            in_collective = module_of(top).startswith(COLLECTIVES)
            is_slow = not in_collective and is_slow_by_nature(top)
            works = is_slow or (not self.wants_batch and (computes or place != last_place))
            waits = self.wants_batch or on_gpu or in_collective
            del top  # or it would keep that function's tensors alive
            with suppress(RuntimeError):  # the store's rank has died, which the watchdog reports
                last_work, all_work = all_work, self.store.add("stall/work", works)
                last_waits, all_waits = all_waits, self.store.add("stall/waits", waits)
                is_well = all_work != last_work or all_waits == last_waits
                if works or (is_well and not self.wants_batch):
                    self.idle = 0.0


def note_progress() -> None:
    """Tell the timers that a loader is getting on with long work, though it yields no batch."""
    for timer in TIMERS:
        timer.reset()


def is_slow_by_nature(top: FrameType) -> bool:
    """Return whether the stack is inside a compiler, a debugger, a save or a task's `totals`."""
    return any(
        module_of(frame) in SLOW_BY_NATURE or frame.f_code.co_name == "totals"
        for frame, _ in traceback.walk_stack(top)
    )


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
