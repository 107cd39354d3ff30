"""Processes that read JPEG files into memory that they share with the rank.

Threads could do it, but a file takes four system calls, and each passes the GIL to another thread
and back. At 12,000 files a second, that takes longer than the reading, and holds up the loop too.
Here a thread asks once for a whole batch, and sleeps until it is there.
"""

import mmap
import multiprocessing
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feedline.data.batch import Target
from feedline.data.decode import is_ordinary_jpeg
from feedline.data.plan import Job
from feedline.data.sources import Source
from feedline.data.workers import start_worker
from feedline.errors import UserError

BLOCK_BYTES = 64 << 20  # per reader: some 600 ImageNet photos


class Found(NamedTuple):
    """The ordinary JPEGs of a job, in order."""

    targets: dict[int, Target]  # by sample index
    lengths: list[int]  # of the first files, which are end to end in the block
    overflow: list[bytes]  # the rest, if the block was too small

    def files(self, block: Tensor) -> list[Tensor]:
        inside = block[: sum(self.lengths)].split(self.lengths) if self.lengths else ()
        return [*inside, *(torch.frombuffer(data, dtype=torch.uint8) for data in self.overflow)]


def read_jpegs(source: Source, indices: list[int], block: memoryview) -> Found:
    found, used = Found({}, [], []), 0
    for index in indices:
        with suppress(Exception):  # the CPU's decoder will meet the same fault, and deal with it
            data, target = source.read(index)
            if isinstance(data, bytes) and is_ordinary_jpeg(data):
                if found.overflow or used + len(data) > len(block):
                    found.overflow.append(data)
                else:
                    block[used : used + len(data)] = data
                    found.lengths.append(len(data))
                    used += len(data)
                found.targets[index] = target
    return found


def serve(sources: dict[str, Source], pipe: Connection, memory: Any) -> None:
    """All that a reader's process does."""
    start_worker(0)
    with suppress(EOFError, ConnectionError):  # the rank has gone
        while True:
            split, indices = pipe.recv()
            found = read_jpegs(sources[split], indices, memoryview(memory).cast("B"))
            pipe.send_bytes(pickle.dumps(found))  # send() would open a file per tensor target


class Reader:
    """One process and its block of memory, for one thread at a time."""

    def __init__(self, sources: dict[str, Source]) -> None:
        # Memory that a child inherits takes no room in /dev/shm, of which a container has little.
        inherits = multiprocessing.get_start_method() == "fork"
        memory: Any = (
            mmap.mmap(-1, BLOCK_BYTES) if inherits else multiprocessing.RawArray("B", BLOCK_BYTES)
        )
        self.block = torch.frombuffer(memory, dtype=torch.uint8)
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = sources, theirs, memory
            self.process = multiprocessing.Process(target=serve, args=arguments, daemon=True)
            self.process.start()

    def read(self, job: Job) -> tuple[list[Tensor], dict[int, Target]]:
        """The job's ordinary JPEGs, which last until the next call; and their targets, by index."""
        try:
            self.pipe.send((job.split, job.indices.tolist()))
            found = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise UserError(
                "A process that reads the files has died. Did the machine run out of memory?"
            ) from None
        return found.files(self.block), found.targets

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Readers(ExitStack):
    """As many readers as there are threads to use them. They end with the `with` block."""

    def __init__(self, sources: dict[str, Source], count: int) -> None:
        super().__init__()
        self.idle: SimpleQueue[Reader] = SimpleQueue()
        for _ in range(count):
            self.idle.put(self.enter_context(closing(Reader(sources))))

    @contextmanager
    def borrow(self) -> Iterator[Reader]:
        reader = self.idle.get()
        try:
            yield reader
        finally:
            self.idle.put(reader)
