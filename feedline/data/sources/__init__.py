"""Where samples come from. A source knows nothing of devices, crops or batches.

Each file here has `splits(root, classes, training, ...)`, which returns the sources by name:
"val", and "train" too if `training`.
"""

import os
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import islice
from multiprocessing import current_process
from types import MappingProxyType
from typing import Any, Literal

from PIL.Image import Image
from torch import Tensor

from feedline import HOME
from feedline.processes import Worker

# The template's files are found under this package's name, as their `_target_`s give it.
__path__.insert(0, str(HOME / "data/sources"))

Content = bytes | Tensor | Image
SplitKey = str | int | list[str | int] | Literal[False] | None  # data.val_split and its like


class Source:
    """All that Feedline may ask of a source. One of your own need not inherit from this."""

    classes: list[str]  # in label order; empty for regression
    labels: Any = None  # every target, [N] or [N, K], if they are known without reading
    folder: str = ""  # that the samples' names begin with
    thread_safe: bool = True  # whether several threads may read at once
    black_and_white: bool | None = None  # whether 255 in a mask is a class: see docs/fields.md
    inferred: Mapping[str, Any] = MappingProxyType({})  # `data` keys that the data itself decided
    field_names: Mapping[str, str | None] = MappingProxyType({})  # its own, such as "label"

    def __len__(self) -> int:
        raise NotImplementedError

    def name(self, index: int) -> str:
        """Say where a sample is, for messages."""
        raise NotImplementedError

    def read(self, index: int) -> Any:
        """Return the image and its target, or a dict of fields: see docs/fields.md.

        The image is a file's bytes, a Pillow image, or a contiguous uint8 or float32 [C, H, W].
        Called from many threads and processes at once. Any exception marks the sample as bad.
        """
        raise NotImplementedError


class Adapter(Source):
    """Gives the defaults of `Source` to an object that does not inherit them."""

    def __init__(self, own: Any) -> None:
        self.own = own
        for name in Source.__annotations__.keys() & dir(own):
            setattr(self, name, getattr(own, name))

    def __len__(self) -> int:
        return len(self.own)

    def name(self, index: int) -> str:
        return self.own.name(index)

    def read(self, index: int) -> Any:
        return self.own.read(index)


def as_source(own: Any) -> Source:
    return own if isinstance(own, Source) else Adapter(own)


def for_each(
    source: Source, work: Callable[[int], Any], indices: Iterable[int], most: int = 16
) -> Iterator[Any]:
    """`work` reads one sample. On slow storage several run at once, if the source allows that."""
    most = most if getattr(source, "thread_safe", True) else 1
    return getattr(source, "in_flight", in_flight)(work, indices, most)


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
