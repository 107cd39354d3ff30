"""Processes that read files, or decode them, into memory that they share with the rank.

Threads could do it, but they would pass the GIL to each other at each of a file's system calls,
and hold it while Pillow converts pixels. Here a thread asks once for many samples, and sleeps until
they are there.
"""

import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.data import uncropped
from feedline.data.dataset import Dataset
from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import COSTS, OTHER, Encoded, Header, for_gpu, row_dtype
from feedline.data.plan import Job
from feedline.data.points import decoded_sizes
from feedline.data.samples import Sample, has_mask, ignoring_bad_files, record_of
from feedline.data.sources import Storage
from feedline.data.workers import start_worker
from feedline.errors import UserError
from feedline.processes import WORKERS

BLOCK_BYTES = 64 << 20  # per reader: some 600 ImageNet photos as files, or 100 decoded
ALIGNMENT = 4  # of each file, as nvCOMP needs

Reply = tuple[Any, np.ndarray | None]  # a table; and its content, if the block was too small


def read_files(dataset: Dataset, job: Job, block: Tensor, pngs: bool = False) -> Reply:
    """Read those of the job's files that a GPU can decode, end to end. This runs in a reader.

    Each is followed by its mask, decoded, if the samples have masks.
    """
    rows, used = [], 0
    memory: Any = block.numpy().data
    for index, sample in dataset.read_stored(job):
        if not (found := sample and parts_for_gpu(dataset, sample, pngs)):
            continue
        data, mask, header, record = found
        rows.append((index, 0, used, len(data), *header, record))
        for piece in data, mask, bytes(-(len(data) + len(mask)) % ALIGNMENT):
            if isinstance(memory, memoryview) and used + len(piece) > len(memory):
                memory = bytearray(memory[:used])  # which grows as it is written to
            memory[used : used + len(piece)] = piece
            used += len(piece)
    overflow = None if isinstance(memory, memoryview) else np.frombuffer(memory, np.uint8)
    return (np.array(rows, row_dtype(dataset.info.record)), used, Storage.slow), overflow


def parts_for_gpu(
    dataset: Dataset, sample: Sample, pngs: bool
) -> tuple[bytes, bytes, Header, np.ndarray] | None:
    """Return a sample's file, its mask's pixels, its header and its record.

    Return None if it needs the CPU's decoder, which also names any sample that is at fault.
    """
    record, found = record_of(sample, dataset.fields.lists), for_gpu(sample.get("image"), pngs)
    is_alike = record.dtype == dataset.info.record.dtype and has_mask(sample) == dataset.has_mask
    if not found or not is_alike:
        return None
    data, header = found
    if not dataset.has_mask:
        return data, b"", header, record
    (size,) = decoded_sizes(np.array([header[1:4]]), dataset.max_side).tolist()
    with ignoring_bad_files():
        return data, dataset.decode_mask(sample, size).numpy().tobytes(), header, record
    return None


def decode_samples(dataset: Dataset, job: Job, block: Tensor) -> Reply:
    """Decode the job's images, end to end. This runs in a reader."""
    decoded = uncropped.decode_all(dataset, job)
    fits = decoded.lengths().sum() * dataset.dtype.itemsize <= len(block)
    packed = decoded.packed_into(block.view(dataset.dtype) if fits else decoded.new_block())
    return (packed.rows, packed.skipped), None if fits else packed.blocks[0].numpy()


def serve(dataset: Dataset, pipe: Connection, memory: Any) -> None:
    """Answer the rank's requests until it has gone. This is all that a reader's process does."""
    start_worker()
    torch.set_num_threads(1)
    block = torch.frombuffer(memory, dtype=torch.uint8)
    with suppress(EOFError, ConnectionError):  # the rank has gone
        while True:
            function, job = pipe.recv()
            try:
                pipe.send(function(dataset, job, block))
            except (UserError, MemoryError) as error:
                pipe.send(error)


class Reader:
    """One process and its block of memory, for one thread at a time."""

    def __init__(self, dataset: Dataset) -> None:
        # Memory that a child inherits takes no room in /dev/shm, of which a container has little.
        inherits = WORKERS.start_method == "fork"
        memory: Any = mmap.mmap(-1, BLOCK_BYTES) if inherits else WORKERS.RawArray("B", BLOCK_BYTES)
        self.block, self.dtype = torch.frombuffer(memory, dtype=torch.uint8), dataset.dtype
        self.pipe, theirs = WORKERS.Pipe()
        with theirs:
            arguments = dataset, theirs, memory
            self.process = WORKERS.Process(target=serve, args=arguments, daemon=True)
            self.process.start()

    def read(self, job: Job, pngs: bool, pin: bool) -> Encoded:
        """Return those of the job's files that a GPU can decode, in a copy of their own."""
        (rows, used, Storage.slow), content = self.call(partial(read_files, pngs=pngs), job)
        return Encoded(rows, [content[:used].pin_memory() if pin else content[:used].clone()])

    def decode(self, job: Job, pin: bool) -> Decoded:
        """Return the job's decoded images, in a copy of their own."""
        (rows, skipped), content = self.call(decode_samples, job)
        pixels, rows["cost"] = content.view(self.dtype)[: rows["shape"].prod(1).sum()], COSTS[OTHER]
        return Decoded(rows, [pixels.pin_memory() if pin else pixels.clone()], skipped)

    def call(
        self, function: Callable[[Dataset, Job, Tensor], Reply], job: Job
    ) -> tuple[Any, Tensor]:
        """Run `function` in the process. Return its table, and the memory that it filled."""
        try:
            self.pipe.send((function, job))
            reply = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise UserError(
                "A process that reads the files has died. Did the machine run out of memory?"
            ) from None
        if isinstance(reply, Exception):
            raise reply
        table, overflow = reply
        return table, self.block if overflow is None else torch.from_numpy(overflow)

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
        """Lend an idle reader, and wait if there is none."""
        reader = self.idle.get()
        try:
            yield reader
        finally:
            self.idle.put(reader)
