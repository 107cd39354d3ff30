"""How fast a run is, how far that is from its ceiling, and where the rest of the time goes.

The ceiling is the speed of the step on a batch that is already on the device.
"""

import multiprocessing
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import compress, islice
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import psutil
import torch
from torch.profiler import _ExperimentalConfig, record_function
from torch.utils._pytree import tree_map_only

from feedline import machine, world
from feedline.data.batch import Batch
from feedline.data.cache import OVERFLOWED
from feedline.data.feed import Feed
from feedline.graphs import GRAPHS, warm_up_steps
from feedline.logs import log

CAUSES = {"data": "waiting for data", "host": "slower steps", "ranks": "other ranks"}
LARGE = 0.1  # a shortfall that deserves advice
CACHING = "cached", "resident"  # the loaders that keep what they decode
CEILING_STEPS = {"cuda": 8, "cpu": 2}  # at most
POLL, LONGEST_WAIT = 0.05, 1.0  # seconds, in waiting for the loader to fall idle
WARM_UP, CEILING, FED = range(3)  # the kinds of step
SETTLE, STEPS = 40, 5  # steps to let the queues settle, and steps to record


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

    def read(self) -> np.ndarray:
        """Return the seconds of the waits, and of the steps, since the last reading.

        They are [2, rank, step]. It waits for the GPU and the ranks.
        """
        end = self.now()
        if self.on_gpu:
            end.synchronize()
        (asked, ready), self.waits = zip(*self.waits), []
        ended = *asked[1:], end
        mine = list(map(self.seconds, asked, ready)), list(map(self.seconds, ready, ended))
        return np.stack(world.gather(mine), axis=1)


def split(waits: np.ndarray, steps: np.ndarray, ceiling_step: float) -> dict[str, float]:
    """Divide the mean rank's seconds, [rank, step], by cause. "ceiling" is what the steps need.

    A step ends on all ranks together, at its all-reduce. So the rank that began it last has the
    shortest step, and whatever more the others took, they spent waiting for that one.
    """
    unhindered = float(steps.min(axis=0).sum())
    needed = min(ceiling_step * steps.shape[1], unhindered)
    return {
        "ceiling": needed,
        "data": float(waits.sum(axis=1).mean()),
        "host": unhindered - needed,
        "ranks": float((steps - steps.min(axis=0)).sum(axis=1).mean()),
    }


def figures(totals: Mapping[str, float]) -> dict[str, float]:
    """Turn the totals of some steps into their speed and shares, under the run folder's names."""
    found = {
        "images_per_s": totals["images"] / totals["seconds"],
        "data_wait": totals["waited"] / totals["seconds"],
    }
    if whole := sum(totals[cause] for cause in ("ceiling", *CAUSES)):  # an old run may have none
        found["of_ceiling"] = totals["ceiling"] / whole
        found |= {f"lost_to_{cause}": totals[cause] / whole for cause in CAUSES}
    return found


def remedies(feed: Feed, graphed: bool) -> dict[str, list[str]]:
    """Return the changes that could shorten this run's waits for data, and its slow steps."""
    on_gpu, workers, dataset = feed.device.type == "cuda", feed.workers or 0, feed.dataset
    can_cache = dataset.transform is None and not dataset.info.is_random
    cache = can_cache and feed.name not in CACHING
    overflows, has_spare_cores = id(dataset) in OVERFLOWED, workers < machine.cores_per_rank()
    decodes_on_cpu = on_gpu and dataset.has_image and feed.name not in ("gpu_decode", *CACHING)
    applies = {
        "data": {
            "more loader.workers": has_spare_cores,
            "loader=gpu_decode": decodes_on_cpu,
            "loader=cached": cache,
            "more loader.streams on slow storage": feed.name == "gpu_decode" and workers > 1,
            "a larger loader.budget_gb": overflows,
            "a smaller data.max_side": overflows,
        },
        "host": {
            "cuda_graph=true": on_gpu and not graphed,
            "fewer loader.workers": workers > 1 and not has_spare_cores,
            "loader=cached": cache,
        },
    }
    return {cause: [*compress(each, each.values())] for cause, each in applies.items()}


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
        self.readings: list[dict[str, float]] = []  # the totals of each, since this process started
        self.totals: Any = Counter()  # of the whole run: see `read`
        self.early: dict[str, float] = {}  # the speed, before any step counts

    def timed(
        self, batches: Iterator[Batch], steps: int, trace: Path | None = None
    ) -> Iterator[Batch]:
        """Yield the same batches, for that many steps. A profiler's trace goes to `trace`."""
        batches = self.with_waits(batches, steps)
        return traced(batches, steps, trace) if trace and world.rank() == 0 else batches

    def with_waits(self, batches: Iterator[Batch], steps: int) -> Iterator[Batch]:
        size, shapes, number = 0, None, 0  # `number` counts the steps with images of those shapes
        for _ in range(steps):
            with self.clock.waiting():
                if number <= self.warm_up_steps:
                    count = self.room_for(size) if number == self.warm_up_steps else 1
                    self.hold(islice(batches, count))
                kind = WARM_UP if number < self.warm_up_steps else CEILING if self.held else FED
                batch = self.held.popleft() if self.held else next(batches)
            self.kinds.append(kind)
            before, shapes = shapes, tree_map_only(torch.Tensor, torch.Tensor.size, batch.images)
            if number and shapes != before:  # another size has a warm-up and a ceiling of its own
                self.kinds, self.ceiling_seconds, number = [WARM_UP] * len(self.kinds), [], 0
            number += 1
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
        waits, steps = self.clock.read()
        if CEILING in kinds:
            self.ceiling_seconds += steps.min(axis=0)[kinds == CEILING].tolist()
            if not self.held:
                speed = self.batch_size / median_low(self.ceiling_seconds)
                log.debug(f"The ceiling, the speed with no loading, is {speed:,.0f} images/s.")
        if FED not in kinds:
            self.early = {"images_per_s": self.batch_size / float(steps[:, -1].max())}
            return self.early

        waits, steps = waits[:, kinds == FED], steps[:, kinds == FED]
        self.waited += waits.sum(axis=1)
        reading = {
            "images": steps.shape[1] * self.batch_size,
            "seconds": float((waits + steps).sum(axis=1).max()),
            "waited": float(waits.sum(axis=1).max()),  # by the worst rank
            **split(waits, steps, median_low(self.ceiling_seconds)),
        }
        self.readings.append(reading)
        self.totals.update(reading)
        return figures(reading)

    def summary(self) -> dict[str, float]:
        """Return the whole run's figures or, if it was all warm-up, the latest."""
        return figures(self.totals) if self.totals["seconds"] else self.early

    def advice(self, feed: Feed) -> list[str]:
        """Say where the second half's time went, and what to try. Filling a cache is left out."""
        if not (half := self.readings[len(self.readings) // 2 :]):
            return []
        later = figures({key: sum(reading[key] for reading in half) for key in half[0]})
        lost = {cause: later[f"lost_to_{cause}"] for cause in CAUSES}
        lines = [
            f"Training ran at {self.summary()['of_ceiling']:.0%} of its ceiling. Its second half "
            f"lost {', '.join(f'{lost[cause]:.0%} to {CAUSES[cause]}' for cause in CAUSES)}."
        ]
        to_try, shortfall = remedies(feed, bool(GRAPHS)), sum(lost.values())
        to_try["data"].append("more cores or faster storage")
        to_try["host"].append("ending any other program that uses the cores or the GPU")
        to_try["ranks"] = [f"more free cores or a faster disk for rank {self.waited.argmax()}"]
        for cause, changes in to_try.items():
            if shortfall >= LARGE and lost[cause] >= shortfall / 3:
                lines.append(f"To lose less to {CAUSES[cause]}, try {', or '.join(changes)}.")
        return lines

    def state_dict(self) -> dict[str, Any]:
        spent = {cause: self.totals[cause] for cause in ("ceiling", *CAUSES)}
        return {key: self.totals[key] for key in ("images", "seconds", "waited")} | {"spent": spent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals = Counter(state | state["spent"])
        del self.totals["spent"]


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
