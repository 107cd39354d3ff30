"""How fast a run is, how far that is from its ceiling, and where the rest of the time goes.

The ceiling is the speed of the step on a batch that is already on the device.
"""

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

from feedline import machine, world
from feedline.data.batch import Batch
from feedline.data.cache import OVERFLOWED
from feedline.data.feed import Feed
from feedline.graphs import GRAPHS, warm_up_steps
from feedline.logs import log

CAUSES = {"data": "waiting for data", "host": "the host", "ranks": "other ranks"}
LARGE = 0.1  # a shortfall that deserves advice
CACHING = "cached", "resident"  # the loaders that keep what they decode
CEILING_STEPS = {"cuda": 8, "cpu": 2}  # at most
POLL, LONGEST_WAIT = 0.05, 1.0  # seconds, in waiting for the loader to fall idle
WARM_UP, CEILING, FED = range(3)  # the kinds of step
SETTLE, STEPS = 40, 5  # steps to let the queues settle, and steps to record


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
    """Times the steps, and the waits for data, on the device's own timeline.

    Time spent in `next()` is the wrong measure. The host runs ahead of the GPU, and may wait there
    while the GPU is busy; and a copy that returns at once may still hold the GPU up. Instead, an
    event goes into the compute stream on each side of `next()`. The first fires when the last step
    ends, and the second when the next batch is ready, so what lies between them is the GPU's wait.
    """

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
        """Time the block, which is `next(batches)`, as a wait for data."""
        before = self.now()
        with record_function("next batch"):
            yield
        self.waits.append((before, self.now()))

    def read(self) -> Times:
        """Return the times of the steps since the last reading. It waits for the GPU."""
        end = self.now()
        if self.on_gpu:
            end.synchronize()
        (asked, ready), self.waits = zip(*self.waits), []
        ended = *asked[1:], end
        return Times(list(map(self.seconds, asked, ready)), list(map(self.seconds, ready, ended)))


def split(ranks: list[Times], ceiling_step: float) -> dict[str, float]:
    """Divide the mean rank's seconds by cause. "ceiling" is the time that the steps need.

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
    """Turn seconds by cause into fractions of the whole, under the run folder's names."""
    whole = sum(seconds.values())
    lost = {f"lost_to_{cause}": seconds[cause] / whole for cause in CAUSES}
    return {"of_ceiling": seconds["ceiling"] / whole} | lost


def total(parts: list[dict[str, float]]) -> dict[str, float]:
    """Add up seconds by cause."""
    return {cause: sum(each.get(cause, 0) for each in parts) for cause in ("ceiling", *CAUSES)}


def describe(whole: Mapping[str, float], later: Mapping[str, float] | None) -> str:
    """Say in words how near its ceiling the run was: in all and in any second half."""
    parts = shares(later or whole)
    lost = [f"{parts[f'lost_to_{cause}']:.0%} to {words}" for cause, words in CAUSES.items()]
    half = f". The second half ran at {parts['of_ceiling']:.0%}" if later else ""
    return (
        f"Training ran at {shares(whole)['of_ceiling']:.0%} of its ceiling{half}, and lost "
        f"{lost[0]}, {lost[1]} and {lost[2]}."
    )


def remedies(feed: Feed, graphed: bool) -> dict[str, list[str]]:
    """Return the changes that could shorten this run's waits for data, and its slow steps."""
    on_gpu, workers, dataset = feed.device.type == "cuda", feed.workers or 0, feed.dataset
    can_cache = dataset.transform is None and not dataset.info.is_random
    cache = can_cache and feed.name not in CACHING
    overflows = id(dataset) in OVERFLOWED
    decodes_on_cpu = on_gpu and dataset.has_image and feed.name not in ("gpu_decode", *CACHING)
    applies = {
        "data": {
            "more loader.workers": workers < machine.cores_per_rank(),
            "loader=gpu_decode": decodes_on_cpu,
            "loader=cached": cache,
            "more loader.streams on slow storage": feed.name == "gpu_decode" and workers > 1,
            "a larger loader.budget_gb": overflows,
            "a smaller data.max_side": overflows,
        },
        "host": {
            "cuda_graph=true": on_gpu and not graphed,
            "fewer loader.workers": workers > 1,
            "loader=cached": cache,
        },
    }
    return {cause: [*compress(each, each.values())] for cause, each in applies.items()}


def advice(
    seconds: Mapping[str, float],
    to_try: Mapping[str, list[str]],
    on_gpu: bool,
    graphed: bool,
    late_rank: int,
) -> list[str]:
    """Return a line for each cause that explains much of a large shortfall, with its `remedies`."""
    lost = sum(seconds[cause] for cause in CAUSES)
    if lost < LARGE * (lost + seconds["ceiling"]):
        return []
    if not on_gpu:
        host = "The model shares its cores with the loader, or another program."
    elif graphed:
        host = "The loader, or another program, takes a share of the GPU itself."
    else:
        host = "The host cannot queue the step's kernels in time."
    if not on_gpu and min(seconds["data"], seconds["host"]) >= lost / 3:  # workers cure only one
        return ["The model and the loader compete for too few cores. Try a smaller image_size."]
    lines = {
        "data": f"The {'GPU' if on_gpu else 'model'} waited for data.",
        "host": host,
        "ranks": f"The ranks waited for each other, and most for rank {late_rank}, whose batches "
        "came late. Check that it has as many free cores, and as fast a disk, as the others.",
    }
    for cause, changes in to_try.items():
        lines[cause] += f" Try {', or '.join(changes)}." if changes else ""
    return [lines[cause] for cause in CAUSES if seconds[cause] >= lost / 3]


class Reading(NamedTuple):
    """The timing of some steps, over all ranks."""

    images: int
    seconds: float
    waited: float  # the seconds that the worst rank waited for data
    spent: dict[str, float]  # seconds by cause
    counts: bool = True  # false if all its steps were of the warm-up or the ceiling

    def plus(self, other: "Reading") -> "Reading":
        return Reading(
            self.images + other.images,
            self.seconds + other.seconds,
            self.waited + other.waited,
            total([self.spent, other.spent]),
        )

    def figures(self) -> dict[str, float]:
        """Return the speed and, if the loader fed these steps, where their time went."""
        figures = {"images_per_s": self.images / self.seconds}
        if self.counts:
            figures["data_wait"] = self.waited / self.seconds
            figures |= shares(self.spent) if self.spent else {}
        return figures


class Meter:
    """Times a run's real steps, and finds its ceiling among them.

    The first steps are the warm-up: compiling, cuDNN's search for kernels and recording a graph.
    The next few batches are gathered on the device beforehand, and their steps run while the loader
    is idle. Those give the ceiling. Only the steps after that count towards the run's speed.
    """

    def __init__(self, device: torch.device, batch_size: int) -> None:
        self.device, self.batch_size, self.warm_up_steps = device, batch_size, warm_up_steps(device)
        self.clock = Clock(device)
        self.kinds: list[int] = []  # of the steps since the last reading
        self.held: deque[Batch] = deque()
        self.ceiling_seconds: list[float] = []  # of each such step
        self.waited = np.zeros(world.size())  # for data, by rank
        self.readings: list[Reading] = []  # since this process started
        self.totals = Reading(0, 0.0, 0.0, {})  # of the whole run

    def timed(
        self, batches: Iterator[Batch], steps: int, trace: Path | None = None
    ) -> Iterator[Batch]:
        """Yield the same batches, for that many steps. A profiler's trace goes to `trace`."""
        batches = self.with_waits(batches, steps)
        return traced(batches, steps, trace) if trace and world.rank() == 0 else batches

    def with_waits(self, batches: Iterator[Batch], steps: int) -> Iterator[Batch]:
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
        """Return how many batches to hold, in the memory that the model has left."""
        count = CEILING_STEPS[self.device.type]
        if self.device.type == "cuda":
            count = min(count, torch.cuda.mem_get_info(self.device)[0] // (8 * batch_bytes))
        return max(1, min(world.gather(count)))

    def hold(self, batches: Iterator[Batch]) -> None:
        """Keep copies, since a loader may reuse a batch's memory once it is asked for the next."""
        self.held.extend(batch.clone() for batch in batches)
        if self.device.type == "cuda" or len(self.held) > 1:
            wait_until_idle(self.device)

    def read(self) -> dict[str, float]:
        """Return the figures since the last reading. It waits for the GPU and the ranks."""
        kinds, self.kinds = np.array(self.kinds), []
        if not len(kinds):
            return {}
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
        seconds = max(rank.total for rank in ranks)
        reading = Reading(
            images=int(chosen.sum()) * self.batch_size,
            seconds=seconds,
            waited=max(rank.wait_share for rank in ranks) * seconds,
            spent=split(ranks, median_low(self.ceiling_seconds or [math.inf])),
            counts=counts,
        )
        self.readings.append(reading)
        if counts:
            self.totals = self.totals.plus(reading)
        return reading.figures()

    def summary(self) -> dict[str, float]:
        """Return the whole run's figures or, if it was all warm-up, the latest."""
        reading = self.readings[-1] if self.readings and not self.totals.seconds else self.totals
        return reading.figures() if reading.seconds else {}

    def advice(self, feed: Feed) -> list[str]:
        """Say where the second half's time went, and what to try. Filling a cache is left out."""
        if not (spent := [reading.spent for reading in self.readings if reading.counts]):
            return []
        later, late_rank = total(spent[len(spent) // 2 :]), int(self.waited.argmax())
        graphed = bool(GRAPHS)
        lines = advice(later, remedies(feed, graphed), self.clock.on_gpu, graphed, late_rank)
        return [describe(self.totals.spent, later if len(spent) > 1 else None), *lines]

    def state_dict(self) -> dict[str, Any]:
        return self.totals._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals = Reading(**state)


def wait_until_idle(device: torch.device) -> None:
    """Wait until the loader's queue is full, and so it uses neither the GPU nor the cores."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    for _ in range(round(LONGEST_WAIT / POLL)):
        before = cpu_seconds()
        time.sleep(POLL)
        if cpu_seconds() - before < POLL / 4:
            break


def cpu_seconds() -> float:
    """Return the CPU time that this rank and its workers have used so far."""
    total = time.process_time()
    for worker in multiprocessing.active_children():
        with suppress(psutil.Error):
            total += sum(psutil.Process(worker.pid).cpu_times()[:2])
    return total


def traced(batches: Iterator[Batch], steps: int, path: Path) -> Iterator[Batch]:
    """Yield the same batches, and write a torch.profiler trace of a few of their steps."""
    yield from islice(batches, max(1, min(SETTLE, steps - STEPS)))
    # Most loaders work in background threads, which the profiler otherwise leaves out.
    everywhere = _ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere) as profiler:
        yield from islice(batches, STEPS)
    profiler.export_chrome_trace(str(path))
    log.info(f"Wrote {path}. Open it at https://ui.perfetto.dev")
    yield from batches
