"""Makes batches on the device ahead of the loop, in threads that each have their own stream.

Threads, not processes: they share the rank's CUDA context and memory, and the heavy calls
(decoding, copying) release the GIL.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.cuda import Event

from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.uncropped import Fetch, make_batch


def in_background(
    fetch: Fetch, dataset: Dataset, jobs: Iterator[Job], device: torch.device, threads: int
) -> Iterator[Batch]:
    """Fetch and finish up to `threads` jobs at once, and yield their batches in order."""

    def make(job: Job, turn: Event | None) -> tuple[Batch, Event | None]:
        if turn:  # the host queues steps long before they run: keep pace with the GPU instead
            turn.synchronize()
        return make_batch(dataset, job, fetch), record_event(device)

    def hand_over(batch: Batch, ready: Event | None) -> Batch:
        use_on_current_stream(batch.tensors(), ready)
        return batch

    with stream_pool(device, range(threads)) as pool:
        pending: deque[Future[tuple[Batch, Event | None]]] = deque()
        for job in jobs:
            pending.append(pool.submit(make, job, record_event(device)))
            if len(pending) > threads + 3:
                yield hand_over(*pending.popleft().result())
        while pending:
            yield hand_over(*pending.popleft().result())


def record_event(device: torch.device) -> Event | None:
    """Record an event that fires when the current stream has done all the work queued so far."""
    on_gpu = device.type == "cuda"
    return torch.cuda.current_stream(device).record_event(Event(blocking=True)) if on_gpu else None


def use_on_current_stream(tensors: Iterable[Tensor], ready: Event | None) -> None:
    """Make tensors that another stream writes, up to `ready`, safe to use on the current one."""
    if ready:
        stream = torch.cuda.current_stream(ready.device)
        stream.wait_event(ready)  # the GPU waits until they are written; the host goes on
        for tensor in tensors:
            tensor.record_stream(stream)  # their memory is not reused until this stream is done


@cache  # PyTorch keeps a pool of memory per stream, so each new stream would take more memory
def side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """Return the device's stream of that number, on which work runs beside the training step."""
    # PyTorch deals streams out of a ring of 32 for each priority. With a priority of their own,
    # these can never be the stream that the loop trains on.
    return torch.cuda.Stream(device, priority=-1)


def stream_pool(device: torch.device, numbers: range) -> AbstractContextManager[ThreadPoolExecutor]:
    """Open a pool that has a thread for each of these side streams."""
    streams = [side_stream(device, number) for number in numbers if device.type == "cuda"]

    def start_thread() -> None:
        if streams:  # a new thread starts out on GPU 0's default stream, whatever its rank
            torch.cuda.set_device(device)
            torch.cuda.set_stream(streams.pop())

    return thread_pool(len(numbers), start_thread)


@contextmanager
def thread_pool(
    threads: int, start: Callable[[], None] | None = None
) -> Iterator[ThreadPoolExecutor]:
    """Open a pool of threads that drops its queued work on the way out."""
    pool = ThreadPoolExecutor(max(threads, 1), "feedline", start)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
