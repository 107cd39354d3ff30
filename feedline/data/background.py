"""Makes batches on the device ahead of the loop, in threads that each have their own stream.

Threads, not processes: they share the rank's CUDA context and memory, and the heavy calls
(decoding, copying) release the GIL.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch
from torch.cuda import Event

from feedline.data.batch import Batch, join
from feedline.data.dataset import Dataset
from feedline.data.decoded import Decoded
from feedline.data.plan import Job

Fetch = Callable[[Job], Decoded]  # gives a job's full-size samples, on the device


@cache  # PyTorch keeps a pool of memory per stream, so each new stream would take more memory
def side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def thread_count(streams: int, workers: int) -> int:
    """A thread for each stream, but no more than the workers allowed."""
    return max(1, min(streams, workers))


@contextmanager
def thread_pool(
    threads: int, start: Callable[[], None] | None = None
) -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its queued work on the way out."""
    pool = ThreadPoolExecutor(max(threads, 1), "feedline", start)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def in_background(
    fetch: Fetch, dataset: Dataset, jobs: Iterator[Job], device: torch.device, threads: int
) -> Iterator[Batch]:
    """Fetch and finish up to `threads` jobs at once, and yield their batches in order."""
    on_gpu = device.type == "cuda"
    streams = [side_stream(device, number) for number in range(threads) if on_gpu]

    def start_thread() -> None:
        if on_gpu:  # a new thread starts out on GPU 0's default stream, whatever its rank
            torch.cuda.set_device(device)
            torch.cuda.set_stream(streams.pop())

    def mark() -> Event | None:
        """An event that fires when the current stream has done all the work queued so far."""
        return torch.cuda.current_stream().record_event(Event(blocking=True)) if on_gpu else None

    def make(job: Job, turn: Event | None) -> tuple[Batch, Event | None]:
        if turn:  # the host queues steps long before they run: keep pace with the GPU instead
            turn.synchronize()
        return join([dataset.finish(part, fetch(part)) for part in dataset.parts(job)]), mark()

    def hand_over(batch: Batch, ready: Event | None) -> Batch:
        if ready:
            stream = torch.cuda.current_stream()
            stream.wait_event(ready)  # the GPU waits until the batch is written; the host goes on
            batch.images.record_stream(stream)  # and this memory is not reused until
            batch.targets.record_stream(stream)  # the step that reads it has run
        return batch

    with thread_pool(threads, start_thread) as pool:
        pending: deque[Future[tuple[Batch, Event | None]]] = deque()
        for job in jobs:
            pending.append(pool.submit(make, job, mark()))
            if len(pending) > threads + 3:
                yield hand_over(*pending.popleft().result())
        while pending:
            yield hand_over(*pending.popleft().result())
