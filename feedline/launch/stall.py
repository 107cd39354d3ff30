"""stall_timeout: ends a run that makes no progress, and says which rank is stuck, and where.

Each rank has a thread that posts its state to the store twice a second. None of this touches the
GPU or the process group, so it works while a collective hangs, inside a CUDA graph too. Time is
counted in those ticks, so a run that is suspended as a whole does not count as stuck.
"""

import json
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from feedline import heartbeat, world
from feedline.heartbeat import Pulse
from feedline.launch.failures import fail
from feedline.processes import WORKERS, leave

TICK = 0.5  # seconds
QUIET = 30  # seconds without progress, before the main thread's stack is looked at
# Where the main thread may stay for long with nothing wrong: in a compiler, or in a debugger.
PATIENT = "/_dynamo/convert_frame.py", "/_inductor/compile_fx.py", "/triton/compiler/", "/bdb.py"
# Where it waits for other ranks.
WAITING = "/torch/distributed/", "/torch/autograd/", "/torch/cuda/", "/nn/parallel/", "/world.py"
PLUMBING = "/hydra/", "/torch/nn/modules/module.py", "/multiprocessing/", "/feedline/launch/"
State = dict[str, Any]


@contextmanager
def watched(store: dist.Store, timeout: float | None, speak: bool) -> Iterator[None]:
    if not timeout:
        yield
        return
    Pulse.reads = heartbeat.new_board(WORKERS)
    # A connection of its own, since a call that waits holds up a connection's other users.
    watch = Watch(store.clone() if world.size() > 1 else store, timeout, speak)
    jobs = watch.observe, watch.exchange
    threads = [threading.Thread(target=job, name="watch-stall", daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield
        world.gather(None)  # a rank that had left would seem to have been stopped
    finally:
        watch.done.set()
        for thread in threads:
            thread.join(TICK)


class Watch:
    def __init__(self, store: dist.Store, timeout: float, speak: bool) -> None:
        self.store, self.timeout, self.speak = store, timeout, speak
        self.rank, self.size = world.rank(), world.size()
        self.done, self.main = threading.Event(), threading.get_ident()
        self.state: State = {"tick": 0, "idle": 0, "reading": {}, "stack": []}
        self.unanswered = 0.0  # seconds since the store last answered

    def observe(self) -> None:
        """Keep `state` up to date."""
        beats, reads = Pulse.beats, Counter[str]()
        while not self.done.wait(TICK):
            reads = Counter({read: reads[read] + 1 for read in heartbeat.reads_under_way()})
            quiet = max([self.state["idle"], *(TICK * ticks for ticks in reads.values())])
            stack = self.main_stack() if quiet > min(self.timeout / 2, QUIET) else []
            busy = Pulse.beats != beats or not Pulse.expected or is_in(stack, PATIENT)
            beats = Pulse.beats
            self.state = {
                "tick": self.state["tick"] + 1,
                "idle": 0 if busy else self.state["idle"] + TICK,
                "reading": {read.partition(" ")[2]: TICK * n for read, n in reads.most_common(3)},
                "stack": stack,
            }
            self.unanswered += TICK
            if self.unanswered > 2 * self.timeout + 10:
                print(f"Error: rank {self.rank} has lost touch with the others.", file=sys.stderr)
                leave(1)

    def main_stack(self) -> list[str]:
        """Only for a run that seems stuck: walking a busy thread's frames can crash Python 3.11."""
        frames = list(traceback.walk_stack(sys._current_frames()[self.main]))[::-1]
        return [f"{f.f_code.co_filename}:{line}, in {f.f_code.co_name}" for f, line in frames]

    def exchange(self) -> None:
        """Post our state, and watch the next rank's. Look at all of them only on a suspicion."""
        silence, last = 0.0, None
        with suppress(dist.DistError):  # the store has gone; `observe` deals with that
            while not self.done.wait(TICK):
                (neighbour,) = self.post_and_read([(self.rank + 1) % self.size])
                silence, last = silence + TICK if neighbour == last else 0, neighbour
                suspect = max(silence, self.state["idle"], *self.state["reading"].values())
                if suspect > self.timeout and (report := self.verdict(silence > self.timeout)):
                    fail(self.store, report, self.speak)

    def post_and_read(self, ranks: list[int]) -> list[State | None]:
        self.store.set(f"state/{self.rank}", json.dumps(self.state))
        keys = [f"state/{rank}" for rank in ranks]
        found = [json.loads(self.store.get(k)) if self.store.check([k]) else None for k in keys]
        self.unanswered = 0
        return found

    def verdict(self, neighbour_is_silent: bool) -> str | None:
        """None while any rank is still getting on: the others may rightly be waiting for it."""
        before = self.post_and_read(everyone := list(range(self.size)))
        for _ in range(4):
            time.sleep(TICK)
            self.post_and_read([])
        states = {
            rank: state or self.state | {"stack": [], "reading": {}}
            for rank, state in enumerate(self.post_and_read(everyone))
        }
        silent = [rank for rank in everyone if not before[rank] or states[rank] == before[rank]]
        longest_read = {r: max(states[r]["reading"].values(), default=0) for r in everyone}
        reading = [rank for rank in everyone if longest_read[rank] > self.timeout]
        idle = all(states[rank]["idle"] > self.timeout for rank in everyone if rank not in silent)
        if self.done.is_set() or not (reading or idle or (silent and neighbour_is_silent)):
            return None
        return describe(states, silent, reading, self.timeout)


def describe(states: dict[int, State], silent: list[int], reading: list[int], limit: float) -> str:
    not_waiting = [rank for rank in states if not is_in(states[rank]["stack"][-2:], WAITING)]
    stuck = silent or reading or not_waiting
    lines = [f"Error: no progress for stall_timeout={limit:g} s."]
    if not stuck:
        lines.append("Every rank is waiting for the GPU or for the other ranks.")
    for rank in (stuck or list(states))[:4]:
        if rank in silent:
            lines.append(f"Rank {rank} does not answer, as if it was stopped.")
        else:
            lines.append(f"Rank {rank} is stuck at:")
        # Of a silent rank, this is what it posted last.
        lines += [f"  {frame}" for frame in telling(states[rank]["stack"])]
        lines += [f"  reading {name}" for name in states[rank]["reading"]]
    return "\n".join(lines)


def is_in(stack: list[str], places: tuple[str, ...]) -> bool:
    return any(place in frame for frame in stack for place in places)


def telling(stack: list[str]) -> list[str]:
    """The innermost frame, and those before it that a reader would want."""
    return [frame for frame in stack[:-1] if not is_in([frame], PLUMBING)][-20:] + stack[-1:]
