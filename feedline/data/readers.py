"""Processes that read files, or decode them, into memory that they share with the rank.

Threads could do it, but they would pass the GIL to each other at each of a file's system calls,
and hold it while Pillow converts pixels. Here a thread asks once for many samples, and sleeps until
they are there.
"""

import mmap
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feedline.data.batch import Target
from feedline.data.dataset import Dataset
from feedline.data.decode import as_tensor, jpeg_frame, worth_drafting
from feedline.data.decoded import Decoded
from feedline.data.nvjpeg import Jpeg
from feedline.data.plan import Job
from feedline.data.workers import start_worker
from feedline.errors import UserError

BLOCK_BYTES = 64 << 20  # per reader: some 600 ImageNet photos as files, or 100 decoded


class Found(NamedTuple):
    """The ordinary JPEGs of a job, in order."""

    about: list[tuple[int, Target, bool]]  # each one's index and target, and if it is progressive
    lengths: list[int]  # of the first files, which are end to end in the block
    overflow: list[bytes]  # the rest, if the block was too small

    def files(self, block: Tensor) -> list[Jpeg]:
        inside = block[: sum(self.lengths)].split(self.lengths) if self.lengths else ()
        contents = zip(self.about, [*inside, *map(as_tensor, self.overflow)], strict=True)
        return [Jpeg(index, data, *rest) for (index, *rest), data in contents]  # type: ignore[arg-type]


def read_jpegs(dataset: Dataset, job: Job, block: Tensor, for_gpu: bool = True) -> Found:
    """Runs in a reader. A CPU leaves out the large ones too, to decode them at a reduced size."""
    found, used, memory = Found([], [], []), 0, block.numpy().data
    for index in job.indices.tolist():
        with suppress(Exception):  # `decode_samples` will meet the same fault, and deal with it
            data, target = dataset.sources[job.split].read(index)
            if not isinstance(data, bytes) or not (frame := jpeg_frame(data)):
                continue
            if not for_gpu and worth_drafting(frame, dataset.max_side):
                continue
            if found.overflow or used + len(data) > len(memory):
                found.overflow.append(data)
            else:
                memory[used : used + len(data)] = data
                found.lengths.append(len(data))
                used += len(data)
            found.about.append((index, target, frame.progressive))
    return found


def decode_samples(dataset: Dataset, job: Job, block: Tensor) -> tuple[Decoded, np.ndarray | None]:
    """Runs in a reader. The pixels go into the block or, if it is too small, into the array."""
    decoded = dataset.decode_all(job)
    fits = decoded.lengths().sum() * dataset.dtype.itemsize <= len(block)
    packed = decoded.packed_into(block.view(dataset.dtype) if fits else decoded.new_block())
    return Decoded(packed.rows, [], packed.skipped), None if fits else packed.blocks[0].numpy()


def serve(dataset: Dataset, pipe: Connection, memory: Any) -> None:
    """All that a reader's process does."""
    start_worker(0)
    torch.set_num_threads(1)
    block = torch.frombuffer(memory, dtype=torch.uint8)
    with suppress(EOFError, ConnectionError):  # the rank has gone
        while True:
            function, job, options = pipe.recv()
            try:
                result = function(dataset, job, block, **options)
            except (UserError, MemoryError) as error:
                result = error
            pipe.send_bytes(pickle.dumps(result))  # send() would open a file per tensor target


class Reader:
    """One process and its block of memory, for one thread at a time."""

    def __init__(self, dataset: Dataset) -> None:
        # Memory that a child inherits takes no room in /dev/shm, of which a container has little.
        inherits = multiprocessing.get_start_method() == "fork"
        memory: Any = (
            mmap.mmap(-1, BLOCK_BYTES) if inherits else multiprocessing.RawArray("B", BLOCK_BYTES)
        )
        self.block, self.dtype = torch.frombuffer(memory, dtype=torch.uint8), dataset.dtype
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = dataset, theirs, memory
            self.process = multiprocessing.Process(target=serve, args=arguments, daemon=True)
            self.process.start()

    def read(self, job: Job, for_gpu: bool) -> list[Jpeg]:
        """The job's ordinary JPEGs, undecoded. They last until the next call."""
        return self.call(read_jpegs, job, for_gpu=for_gpu).files(self.block)

    def decode(self, job: Job, for_gpu: bool) -> Decoded:
        """The job's samples, copied out of the block: for a GPU, into pinned memory."""
        decoded, overflow = self.call(decode_samples, job)
        pixels = self.block.view(self.dtype) if overflow is None else torch.from_numpy(overflow)
        pixels = pixels[: decoded.lengths().sum()]
        decoded.blocks = [pixels.pin_memory() if for_gpu else pixels.clone()]
        return decoded

    def call(self, function: Callable[..., Any], job: Job, **options: Any) -> Any:
        try:
            self.pipe.send((function, job, options))
            result = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise UserError(
                "A process that reads the files has died. Did the machine run out of memory?"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Readers(ExitStack):
    """As many readers as there are threads to use them. They end with the `with` block."""

    def __init__(self, dataset: Dataset, count: int) -> None:
        super().__init__()
        self.idle: LifoQueue[Reader] = LifoQueue()  # a block takes no memory until it is used
        for _ in range(count):
            self.idle.put(self.enter_context(closing(Reader(dataset))))

    @contextmanager
    def borrow(self) -> Iterator[Reader]:
        reader = self.idle.get()
        try:
            yield reader
        finally:
            self.idle.put(reader)
