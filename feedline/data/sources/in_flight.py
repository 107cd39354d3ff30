"""Keeps as many reads in flight as the storage's latency needs, and on a fast disk only one."""

import os
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import islice
from multiprocessing import current_process
from typing import Any

from feedline.processes import Worker

SLOW = 0.0005  # seconds. A file in the page cache takes a tenth of this
MOST = 256  # reads in flight in one process
THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Storage:
    slow = False  # whether every read of the last call waited. A rank hears it from its readers


def in_flight(read: Callable[[Any], Any], items: Iterable[Any], most: int = 16) -> Iterator[Any]:
    """`map(read, items)`. Once two reads have had to wait, up to `most` threads share the rest.

    A pool starts a thread only when none is idle, so their number follows the latency.
    """
    items, most = iter(items), min(most, MOST, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    alone = most <= 1 or threading.current_thread().name.startswith("in_flight")
    waits = 0
    for item in items if alone or not Storage.slow else ():
        result, waited = timed(read, item)
        yield result
        if (waits := waits + waited) == 2 and not alone:
            break
    # Starting a thread costs more than a read does, so a loader's own processes keep theirs.
    is_worker = isinstance(current_process(), Worker)
    with nullcontext(lasting_pool(os.getpid())) if is_worker else new_pool() as pool:
        started = (pool.submit(timed, read, item) for item in items)
        pending, slow = deque(islice(started, most)), True
        while pending:
            result, waited = pending.popleft().result()
            pending.extend(islice(started, 1))
            Storage.slow = slow = slow and waited
            yield result


def new_pool(_process: int = 0) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST, "in_flight")


lasting_pool = cache(new_pool)


def timed(read: Callable[[Any], Any], item: Any) -> tuple[Any, bool]:
    """A read has waited if it slept for most of its time. One that lacked a core did not sleep."""
    sleeps = resource.getrusage(THIS_THREAD).ru_nvcsw
    began, cpu = time.perf_counter(), time.thread_time()
    result = read(item)
    took_long = time.perf_counter() - began > max(SLOW, 2 * (time.thread_time() - cpu))
    return result, took_long and resource.getrusage(THIS_THREAD).ru_nvcsw > sleeps
