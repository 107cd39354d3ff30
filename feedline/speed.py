"""How fast a run is, and where its time goes."""

import math
import multiprocessing
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import compress, islice
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch.profiler import _ExperimentalConfig, record_function

from feedline import world
from feedline.data.batch import Batch
from feedline.logs import log


class Times(NamedTuple):
    """One rank's seconds, for each step."""

    waits: list[float]  # until its batch was ready
    steps: list[float]  # from then until the step had run

    @property
    def total(self) -> float:
        return sum(self.waits) + sum(self.steps)

    @property
    def wait_share(self) -> float:
        return sum(self.waits) / self.total


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.waits: list[tuple[Any, Any]] = []

    def now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def seconds(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self.on_gpu else end - start

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Goes around `next(batches)`."""
        before = self.now()
        with record_function("next batch"):
            yield
        self.waits.append((before, self.now()))

    def read(self) -> Times:
        """The steps since the last reading. The host waits here for the GPU to catch up."""
        end = self.now()
        if self.on_gpu:
            end.synchronize()
        (asked, ready), self.waits = zip(*self.waits), []
        ended = *asked[1:], end
        return Times(list(map(self.seconds, asked, ready)), list(map(self.seconds, ready, ended)))


CAUSES = {"data": "waiting for data", "host": "the host", "ranks": "other ranks"}
LARGE = 0.1  # a shortfall that deserves advice

A_CACHE = "loader=cached, which decodes only once, or on slow storage more loader.streams"
A_LARGER_CACHE = "a larger loader.budget_gb, or data.max_side (the first epoch is always slower)"
NEXT_LOADER = {"gpu_decode": A_CACHE, "cached": A_LARGER_CACHE, "resident": A_LARGER_CACHE}


def split(ranks: list[Times], ceiling_step: float) -> dict[str, float]:
    """The seconds that the mean rank spent, by cause. "ceiling" is the time that the steps need.

    A step ends on all ranks together, at its all-reduce. So the rank that began it last has the
    shortest step, and whatever more the others took, they spent waiting for that one.
    """
    steps = np.array([rank.steps for rank in ranks])  # [rank, step]
    unhindered = float(steps.min(axis=0).sum())
    needed = min(ceiling_step * steps.shape[1], unhindered)
    return {
        "ceiling": needed,
        "data": float(np.mean([sum(rank.waits) for rank in ranks])),
        "host": unhindered - needed,
        "ranks": float((steps - steps.min(axis=0)).sum(axis=1).mean()),
    }


def shares(seconds: Mapping[str, float]) -> dict[str, float]:
    """As fractions that add up to 1, under the names that the run folder uses."""
    whole = sum(seconds.values())
    lost = {f"lost_to_{cause}": seconds[cause] / whole for cause in CAUSES}
    return {"of_ceiling": seconds["ceiling"] / whole} | lost


def total(parts: list[dict[str, float]]) -> dict[str, float]:
    return {cause: sum(each.get(cause, 0) for each in parts) for cause in ("ceiling", *CAUSES)}


def describe(whole: Mapping[str, float], later: Mapping[str, float]) -> str:
    parts = shares(later)
    lost = [f"{parts[f'lost_to_{cause}']:.0%} to {words}" for cause, words in CAUSES.items()]
    return (
        f"Training ran at {shares(whole)['of_ceiling']:.0%} of its ceiling. The second half ran at "
        f"{parts['of_ceiling']:.0%}, and lost {lost[0]}, {lost[1]} and {lost[2]}."
    )


def advice(
    seconds: Mapping[str, float], loader: str, on_gpu: bool, graphed: bool, late_rank: int
) -> list[str]:
    """A line for each cause that explains much of a large shortfall."""
    lost = sum(seconds[cause] for cause in CAUSES)
    if lost < LARGE * (lost + seconds["ceiling"]):
        return []
    if on_gpu:
        faster = NEXT_LOADER.get(loader, "loader=gpu_decode, which decodes on the GPU")
    else:
        faster = NEXT_LOADER.get(loader, "more loader.workers, or loader=cached")
    lighter = "fewer loader.workers" + ", or loader=cached" * (loader not in ("cached", "resident"))
    if not on_gpu:
        host = f"The model shares its cores with the loader, or another program. Try {lighter}."
    elif graphed:
        host = f"The loader, or another program, takes a share of the GPU itself. Try {lighter}."
    else:
        host = f"The host cannot queue the step's kernels in time. Try a CUDA graph, {lighter}."
    if not on_gpu and min(seconds["data"], seconds["host"]) >= lost / 3:  # workers cure only one
        return ["The model and the loader compete for too few cores. Try a smaller image_size."]
    lines = {
        "data": f"The {'GPU' if on_gpu else 'model'} waited for data. Try {faster}.",
        "host": host,
        "ranks": f"The ranks waited for each other, and most for rank {late_rank}, whose batches "
        "came late. Check that it has as many free cores, and as fast a disk, as the others.",
    }
    return [lines[cause] for cause in CAUSES if seconds[cause] >= lost / 3]


CEILING_STEPS = {"cuda": 8, "cpu": 2}  # at most
POLL, LONGEST_WAIT = 0.05, 1.0  # seconds, in waiting for the loader to fall idle
WARM_UP, CEILING, FED = range(3)  # the kinds of step


class Reading(NamedTuple):
    images: int
    seconds: float
    wait_share: float  # of the worst rank
    spent: dict[str, float]  # seconds by cause: see shortfall.py
    counts: bool  # false if all its steps were of the warm-up or the ceiling


class Meter:
    def __init__(self, device: torch.device, batch_size: int, warm_up_steps: int) -> None:
        self.device, self.batch_size, self.warm_up_steps = device, batch_size, warm_up_steps
        self.clock = Clock(device)
        self.kinds: list[int] = []  # of the steps since the last reading
        self.held: deque[Batch] = deque()
        self.ceiling_seconds: list[float] = []  # of each such step
        self.waited = np.zeros(world.size())  # for data, by rank

    def timed(self, batches: Iterator[Batch], steps: int) -> Iterator[Batch]:
        """The same batches, in the same order."""
        size = 0
        for number in range(steps):
            with self.clock.waiting():
                if number <= self.warm_up_steps:
                    count = self.room_for(size) if number == self.warm_up_steps else 1
                    self.hold(islice(batches, count))
                kind = WARM_UP if number < self.warm_up_steps else CEILING if self.held else FED
                batch = self.held.popleft() if self.held else next(batches)
            self.kinds.append(kind)
            size = sum(tensor.nbytes for tensor in batch.tensors())
            yield batch

    def room_for(self, batch_bytes: int) -> int:
        """How many batches to hold. By now the model has taken the memory that it needs."""
        count = CEILING_STEPS[self.device.type]
        if self.device.type == "cuda":
            count = min(count, torch.cuda.mem_get_info(self.device)[0] // (8 * batch_bytes))
        return max(1, min(world.gather(count)))

    def hold(self, batches: Iterator[Batch]) -> None:
        """Copies, since a loader may reuse a batch's memory once it has been asked for the next."""
        self.held.extend(batch.clone() for batch in batches)
        if self.device.type == "cuda" or len(self.held) > 1:
            wait_until_idle(self.device)

    def read(self) -> Reading | None:
        """The steps since the last reading. The host waits here for the GPU and the other ranks."""
        kinds, self.kinds = np.array(self.kinds), []
        if not len(kinds):
            return None
        ranks = world.gather(self.clock.read())
        if CEILING in kinds:
            steps = np.min([rank.steps for rank in ranks], axis=0)
            self.ceiling_seconds += steps[kinds == CEILING].tolist()
            if not self.held:
                speed = self.batch_size / median_low(self.ceiling_seconds)
                log.info(f"The ceiling, the speed with no loading, is {speed:,.0f} images/s.")

        chosen, counts = kinds == kinds.max(), bool(kinds.max() == FED)
        ranks = [
            Times([wait * counts for wait in compress(waits, chosen)], [*compress(steps, chosen)])
            for waits, steps in ranks
        ]
        self.waited += [sum(rank.waits) for rank in ranks]
        return Reading(
            images=int(chosen.sum()) * self.batch_size,
            seconds=max(rank.total for rank in ranks),
            wait_share=max(rank.wait_share for rank in ranks),
            spent=split(ranks, median_low(self.ceiling_seconds or [math.inf])),
            counts=counts,
        )


def wait_until_idle(device: torch.device) -> None:
    """A loader rests once its queue is full. It then takes no part of the GPU or of the cores."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    for _ in range(round(LONGEST_WAIT / POLL)):
        before = cpu_seconds()
        time.sleep(POLL)
        if cpu_seconds() - before < POLL / 4:
            break


def cpu_seconds() -> float:
    """Used so far by this rank and its workers."""
    total = time.process_time()
    for worker in multiprocessing.active_children():
        with suppress(psutil.Error):
            total += sum(psutil.Process(worker.pid).cpu_times()[:2])
    return total


SETTLE, STEPS = 40, 5  # steps to let the queues settle, and steps to record


def traced(batches: Iterator[Batch], steps: int, path: Path) -> Iterator[Batch]:
    yield from islice(batches, max(1, min(SETTLE, steps - STEPS)))
    # Most loaders work in background threads, which the profiler otherwise leaves out.
    everywhere = _ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere) as profiler:
        yield from islice(batches, STEPS)
    profiler.export_chrome_trace(str(path))
    log.info(f"Wrote {path}. Open it at https://ui.perfetto.dev")
    yield from batches
