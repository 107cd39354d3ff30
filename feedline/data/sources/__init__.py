"""What a source of samples is, and how several of its samples are read at once.

A source knows nothing of devices, crops or batches. Each `_target_` in conf/data/ is a function
`splits(root, classes, training, ...)`, which returns the sources by name: "val", and "train" too if
`training`.
"""

import os
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cache, cached_property
from itertools import islice
from multiprocessing import current_process
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from PIL.Image import Image
from torch import Tensor

from feedline import HOME
from feedline.data.seeding import generators_in, next_draws, seeded
from feedline.errors import UserError
from feedline.processes import Worker

# The template's files are found under this package's name, as their `_target_`s give it.
__path__.insert(0, str(HOME / "data/sources"))

SLOW = 0.0005  # seconds. A file in the page cache takes a tenth of this
MOST = 256  # reads in flight in one process
TRIED = 16  # samples, from all over a source, that show whether it is random
THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

Content = bytes | Tensor | Image
SplitKey = str | int | list[str | int] | Literal[False] | None  # data.val_split and its like


class Source:
    """The samples of one split: all that Feedline may ask of them, with its defaults.

    A source of your own need not inherit from this. It needs `classes`, `__len__`, `name` and
    `read`, and `Adapter` gives it the rest.
    """

    classes: list[str]  # in label order; empty for regression
    # Every target, if they are known without reading: an array of [N] classes or of [N, K]
    # numbers. Many flags may be `Tags`, which have an array's shape, dtype, indexing and sums.
    labels: Any = None
    folder: str = ""  # that the samples' names begin with
    names: Any = None  # the rest of each name, if it has them packed as `index.Names`
    thread_safe: bool = True  # whether several threads may read at once
    black_and_white: bool | None = None  # whether 255 in a mask is a class: see docs/fields.md
    inferred: Mapping[str, Any] = MappingProxyType({})  # `data` keys that the data itself decided
    field_names: Mapping[str, str | None] = MappingProxyType({})  # such as "label" for "target"
    list_fields: Sequence[str] = ()  # of numbers, that arrive as lists even if they seem alike
    unasked: Sequence[str] = ()  # fields of text that nobody named. Mixing leaves them out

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

    def subset(self, chosen: np.ndarray) -> "Source":
        """Return a source of the samples for which the mask `chosen` is true."""
        raise UserError("holdout cannot divide this source: it has no `subset`.")

    def in_flight(self, work: Callable[[int], Any], indices: Iterable[int], most: int) -> Any:
        """Yield `work(index)` for each index, with up to `most` of its reads under way at once."""
        return in_flight(work, indices, most)

    def spread(self) -> list[int]:
        """Return the indices of a few samples from all over it."""
        return np.unique(np.linspace(0, len(self) - 1, TRIED).astype(int)).tolist()

    @cached_property
    def generators(self) -> list[Any]:
        return generators_in(self)

    @cached_property
    def needs_seeding(self) -> bool:
        """Whether each read must be seeded.

        Seeded reads cannot overlap, so one that threads may read is first seen to draw numbers.
        """

        def attempt(index: int) -> None:
            with suppress(Exception):  # a bad file is reported when its batch comes
                self.read(index)

        if not self.thread_safe or self.generators:
            return True
        with seeded(0):
            untouched = next_draws()
        with seeded(0):
            list(for_each(self, attempt, self.spread()))
            return next_draws() != untouched

    @cached_property
    def targets(self) -> list[Any] | None:
        """The `labels` as a list, as ImageFolder has them; or None, if they are not known."""
        return None if self.labels is None else np.asarray(self.labels).tolist()

    @cached_property
    def class_to_idx(self) -> dict[str, int]:
        """Each class's label, by its name, as ImageFolder has it."""
        return {name: label for label, name in enumerate(self.classes)}


class Adapter(Source):
    """Makes a `Source` of an object that does not inherit from it, and passes on its attributes."""

    def __init__(self, own: Any) -> None:
        self.own = own
        for name in *Source.__annotations__, "class_to_idx", "name", "read":
            if hasattr(own, name):
                setattr(self, name, getattr(own, name))
        dtype = getattr(self.labels, "dtype", None)
        if not (isinstance(dtype, np.dtype) and dtype.kind in "biuf"):
            self.labels = None  # A list, or text, only happens to have that name.

    @cached_property
    def targets(self) -> Any:
        return self.own.targets if hasattr(self.own, "targets") else super().targets

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """Pickle only the object itself, which may leave out what cannot be pickled."""
        return Adapter, (self.own,)

    def __len__(self) -> int:
        return len(self.own)

    def subset(self, chosen: np.ndarray) -> Source:
        subset = getattr(self.own, "subset", None)
        return as_source(subset(chosen)) if callable(subset) else super().subset(chosen)


def as_source(own: Any) -> Source:
    """Return `own` if it is a `Source`, or else an `Adapter` of it."""
    return own if isinstance(own, Source) else Adapter(own)


def for_each(
    source: Source, work: Callable[[int], Any], indices: Iterable[int], most: int = 16
) -> Iterator[Any]:
    """Yield `work(index)` for each index, where `work` reads that sample of `source`.

    On slow storage up to `most` calls run at once, if the source allows that.
    """
    return source.in_flight(work, indices, most if source.thread_safe else 1)


class Storage:
    """What this process has learned about the speed of the storage."""

    slow = False  # whether every read of the last call waited. A rank hears it from its readers


def in_flight(read: Callable[[Any], Any], items: Iterable[Any], most: int = 16) -> Iterator[Any]:
    """Yield `read(item)` for each item, in order, and overlap the reads if they are slow.

    Once two reads have had to wait, up to `most` threads share the rest. A pool starts a thread
    only when none is idle, so their number follows the latency. It updates `Storage.slow`.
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
    with nullcontext(lasting_pool(os.getpid())) if is_worker else new_read_pool() as pool:
        started = (pool.submit(timed, read, item) for item in items)
        pending, slow = deque(islice(started, most)), True
        while pending:
            result, waited = pending.popleft().result()
            pending.extend(islice(started, 1))
            Storage.slow = slow = slow and waited
            yield result


def new_read_pool(_process: int = 0) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST, "in_flight")


lasting_pool = cache(new_read_pool)  # one for each process id, since threads do not survive a fork


def timed(read: Callable[[Any], Any], item: Any) -> tuple[Any, bool]:
    """Return `read(item)`, and whether it waited for the storage.

    A read has waited if it slept for most of its time. One that only lacked a core did not sleep.
    """
    sleeps = resource.getrusage(THIS_THREAD).ru_nvcsw
    began, cpu = time.perf_counter(), time.thread_time()
    result = read(item)
    took_long = time.perf_counter() - began > max(SLOW, 2 * (time.thread_time() - cpu))
    return result, took_long and resource.getrusage(THIS_THREAD).ru_nvcsw > sleeps
