"""stall_timeout: ends a rank that gets no new batch, and prints where each of its threads is.

It watches from a thread of its own, so it works while a collective hangs, inside a CUDA graph too.
It counts its own ticks, not the clock's, so a run that is suspended as a whole is not ended.
"""

import faulthandler
import sys
import threading
import time
import traceback

from feedline import world
from feedline.processes import leave

TICK = 0.5  # seconds
GRACE = 2  # seconds for the other ranks to print their stacks too
SLOW_BY_NATURE = "/_dynamo/convert_frame.py", "/_inductor/compile_fx.py", "/bdb.py"


class StallTimer:
    def __init__(self, timeout: float | None) -> None:
        self.timeout, self.idle, self.rank = timeout, 0.0, world.rank()
        self.done, self.main = threading.Event(), threading.get_ident()
        if timeout:
            threading.Thread(target=self.watch, args=[timeout], name="stall", daemon=True).start()

    def reset(self) -> None:
        self.idle = 0.0

    def close(self) -> None:
        self.done.set()

    def watch(self, timeout: float) -> None:
        while not self.done.wait(TICK):
            self.idle += TICK
            if self.idle > timeout and self.is_compiling_or_debugging():
                self.reset()
            elif self.idle > timeout:
                message = f"Error: rank {self.rank} got no batch for stall_timeout={timeout:g} s."
                print(message, "Its threads are at:", file=sys.stderr, flush=True)
                faulthandler.dump_traceback(2)
                time.sleep(GRACE)
                leave(1)

    def is_compiling_or_debugging(self) -> bool:
        stack = traceback.extract_stack(sys._current_frames()[self.main])
        return any(frame.filename.endswith(SLOW_BY_NATURE) for frame in stack)
