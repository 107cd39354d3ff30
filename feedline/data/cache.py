"""Decoded images, packed end to end in one block of host or GPU memory.

Nothing is ever evicted: an epoch visits each sample once, so none is needed more often than
another. If not all fit, `Admission` chooses.

The ranks of a machine share a host cache without locks: all read the whole block, each writes to
its own part of it, and a sample's entry appears only once its pixels are there.
"""

import ctypes
import math
import mmap
import os
import pickle
import threading
from concurrent.futures import Executor
from contextlib import suppress
from typing import IO, Self
from weakref import WeakValueDictionary

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.profiler import record_function

from feedline import machine, world
from feedline.data.dataset import Dataset
from feedline.data.images.decoded import Decoded, row_type
from feedline.data.plan import Job
from feedline.data.transfer import wait_for_stream
from feedline.errors import UserError

GB = 10**9
PAGE = 2048  # values. The host copies from the cache in whole pages
PAGES_AT_ONCE = 16384  # for one core to copy
WRITE_AT_ONCE = 16 << 20  # values, for one core to write
UNSEEN, SEEN, ARRIVING, PRESENT = range(4)  # a sample's state
NO_ROOM = -1  # in place of a pickle's start
MFD_CLOEXEC = 1  # from <sys/mman.h>
TIERS = 16  # each costs twice as much per byte as the one below
MARGIN = 1.5  # on the prediction. It costs no room in the end, when nothing is left to come
SPARE_BYTES = 16 << 20  # for the fields that are lists, beyond twice their estimate
OVERFLOWED = WeakValueDictionary[int, Dataset]()  # by id: those that a cache had no room for


class HostMemory:
    """Memory for a cache, which only this rank sees. Its pages are taken as they are written."""

    def __init__(self) -> None:
        self.free, self.rank, self.sharers = machine.free_memory(), 0, 1
        self.file: IO[bytes] | None = None

    @classmethod
    def shared(cls) -> Self:
        """Make memory that all the ranks of a machine see. Every rank must call this together.

        It is a file with no name, so it goes when the last rank does, however that happens, and the
        size of /dev/shm does not limit it.
        """
        memory = cls()
        if world.size() == 1:
            return memory
        if not psutil.LINUX:
            raise UserError(
                "Ranks can share a cache only on Linux. Use nproc=1, or another loader."
            )
        # From the C library, since conda's builds of Python leave os.memfd_create out.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"feedline-cache", MFD_CLOEXEC)
        if descriptor < 0:
            raise UserError(f"Cannot create the shared cache: {os.strerror(ctypes.get_errno())}.")
        paths, free = zip(*world.gather((f"/proc/{os.getpid()}/fd/{descriptor}", memory.free)))
        memory.free = min(free[rank] for rank in world.local_ranks())
        memory.rank, memory.sharers = world.local_rank(), world.local_size()
        if memory.sharers > 1:
            memory.file = open(paths[world.local_ranks()[0]], "r+b")  # noqa: SIM115
        world.gather(None)  # everyone has it
        os.close(descriptor)
        return memory

    def allocate(self, size: int) -> mmap.mmap:
        """Return `size` zeroed bytes. Only the first call's are shared. It waits for no rank."""
        if file := self.file:
            with file:
                self.file = None
                file.truncate(size)  # all ranks ask for the same size
                return mmap.mmap(file.fileno(), size)
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only a hint, which not every system knows
            block.madvise(mmap.MADV_HUGEPAGE)  # far fewer page faults while the cache fills
        return block


class Admission:
    """Picks the images that a cache with too little room takes in: the costliest to decode.

    An epoch visits the samples in a random order, so those seen so far predict the rest. An image
    gets in only if that leaves room for the costlier ones still to come.
    """

    def __init__(self) -> None:
        self.samples, self.sizes = 0, np.zeros(TIERS)  # seen so far; and their size, by tier

    def observe(self, sizes: np.ndarray, costs: np.ndarray) -> None:
        """Note images that are seen for the first time."""
        self.samples += len(sizes)
        self.sizes += np.bincount(tiers_of(costs), sizes, TIERS)

    def choose(self, sizes: np.ndarray, costs: np.ndarray, room: int, to_come: float) -> np.ndarray:
        """Return a mask of the images to keep. The cache has yet to see `to_come` other samples."""
        costlier = self.sizes.sum() - self.sizes.cumsum()
        reserved = MARGIN * to_come * costlier / max(self.samples, 1)
        tiers, chosen = tiers_of(costs), np.zeros(len(sizes), bool)
        for tier in np.unique(tiers)[::-1]:
            members = tiers == tier
            chosen[members] = sizes[members].cumsum() <= room - reserved[tier]
            room -= sizes[members & chosen].sum()
        return chosen


def tiers_of(costs: np.ndarray) -> np.ndarray:
    """Return each cost's tier: its logarithm to base 2."""
    return np.log2(costs.clip(1, 2 ** (TIERS - 1))).astype(int)


class Pickles:
    """The entries of fields that are lists, end to end. Each rank writes to its own part."""

    def __init__(self, memory: memoryview, rank: int, sharers: int) -> None:
        share = len(memory) // sharers
        self.memory, self.used, self.end = memory, share * rank, share * (rank + 1)

    def add(self, entry: object) -> int:
        """Write an entry, and return where it starts, or NO_ROOM."""
        start, data = self.used, pickle.dumps(entry)
        if start + len(data) > self.end:
            return NO_ROOM
        self.used += len(data)
        self.memory[start : self.used] = data
        return start

    def load(self, start: int) -> object:
        return pickle.loads(self.memory[start:])  # a pickle marks its own end


class Cache:
    """Keeps whole decoded images, by their samples' indices."""

    def __init__(self, dataset: Dataset, device: torch.device, size: int, host: HostMemory) -> None:
        """Make room for `size` bytes on `device`.

        A cache on the host stops filling early if the model, or another program, takes half of
        what would have been left.
        """
        on_host = device.type == "cpu"
        self.leave_free = (machine.free_memory() - size) // 2 if on_host else 0
        values = max(size // dataset.dtype.itemsize, 1)
        padded, lists = PAGE * math.ceil(values / PAGE), dataset.fields.lists
        self.row_type, record = row_type(dataset.info.record), dataset.info.record.dtype
        # Ranks cannot share Python's objects. So a row has a place in `pickles` for each of those.
        kinds = [(name, np.int64 if name in lists else record[name]) for name in record.names or ()]
        row = row_type(np.zeros((), kinds))
        lengths = [len(source) for source in dataset.sources.values()]
        count, pixels = sum(lengths), on_host * padded * dataset.dtype.itemsize
        for_lists = bool(lists) * (2 * count * dataset.info.list_bytes + SPARE_BYTES)

        # One block holds any pixels, then a row for each sample, their states, and the pickles.
        total = pixels + count * (row.itemsize + 1) + for_lists
        block = (host if on_host else HostMemory()).allocate(total)
        if on_host:
            self.memory = torch.frombuffer(block, dtype=dataset.dtype, count=padded)
        else:
            self.memory = torch.empty(padded, dtype=dataset.dtype, device=device)
        rows = np.frombuffer(block, row, count, pixels)
        states = np.frombuffer(block, np.uint8, count, pixels + rows.nbytes)
        self.rows = dict(zip(dataset.sources, np.split(rows, np.cumsum(lengths))))
        self.states = dict(zip(dataset.sources, np.split(states, np.cumsum(lengths))))
        rank, self.sharers = (host.rank, host.sharers) if on_host else (0, 1)
        share = values // self.sharers
        self.used, self.end = share * rank, share * (rank + 1)
        self.pickles = Pickles(memoryview(block)[total - for_lists :], rank, self.sharers)
        self.dataset, self.admission, self.lock = dataset, Admission(), threading.Lock()

    def find(self, job: Job) -> tuple[Decoded, Job]:
        """Return those of the job's samples that are here, and a job for the rest."""
        here = self.states[job.split][job.indices] == PRESENT
        rows = self.rows[job.split][job.indices[here]].astype(self.row_type, copy=False)
        for name in self.dataset.fields.lists:
            np.frompyfunc(self.pickles.load, 1, 1)(column := rows["record"][name], out=column)
        return Decoded(rows, [self.memory]), job.rows(~here)

    def keep(self, split: str, decoded: Decoded, cores: Executor) -> None:
        """Copy in those of the images that are worth their room."""
        if not decoded or (self.leave_free and machine.free_at_peak() < self.leave_free):
            return
        indices, states = decoded.rows["index"], self.states[split]
        sizes, costs = decoded.lengths(), decoded.rows["cost"]
        with self.lock:
            unseen = states[indices] == UNSEEN
            self.admission.observe(sizes[unseen], costs[unseen])
            states[indices[unseen]] = SEEN
            to_come = sum(len(each) - np.count_nonzero(each) for each in self.states.values())
            # Not a fallback sample, which must be reported each time; and not one that another
            # thread has brought, since the loader reads ahead into the next epoch.
            wanted = (states[indices] == SEEN) & ~np.isin(indices, list(decoded.skipped))
            start, room = self.used, self.end - self.used
            fits = self.admission.choose(sizes * wanted, costs, room, to_come / self.sharers)
            if (wanted & ~fits).any():
                OVERFLOWED[id(self.dataset)] = self.dataset
            decoded = decoded[wanted & fits]
            for name in self.dataset.fields.lists:
                column = decoded.rows["record"][name]
                column[:] = list(map(self.pickles.add, column))
                decoded = decoded[column != NO_ROOM]
            states[decoded.rows["index"]] = ARRIVING
            self.used += int(decoded.lengths().sum())
            place = self.memory[start : self.used]
        if decoded:
            rows = write(decoded, place, cores)
            rows["offset"] += start
            self.rows[split][rows["index"]] = rows
            states[rows["index"]] = PRESENT


def upload(found: Decoded, device: torch.device, cores: Executor) -> Decoded:
    """Bring images that were found in a cache to `device`."""
    if not found or found.blocks[0].device == device:
        return found
    return gather(found, pin=True, cores=cores).to(device)


def gather(found: Decoded, pin: bool, cores: Executor) -> Decoded:
    """Copy out the pages that hold these images, or the lines of them that their crops read.

    That is more bytes than the crops themselves, but it takes few calls, and long runs copy
    fastest. A fast step needs more bytes than a few cores can copy, so `cores` share the work.
    """
    pages, rows = found.blocks[0].view(-1, PAGE), found.rows.copy()
    last = rows["offset"] + ((rows["shape"] - 1) * rows["strides"]).sum(axis=1)
    first = rows["offset"] // PAGE
    counts = last // PAGE - first + 1
    moves = counts.cumsum() - counts - first  # of each image, in pages
    wanted = torch.from_numpy(np.arange(counts.sum()) - moves.repeat(counts))
    rows["offset"] += PAGE * moves
    block = pages.new_empty(len(wanted), PAGE, pin_memory=pin)

    def copy(numbers: Tensor, place: Tensor) -> None:
        torch.index_select(pages, 0, numbers, out=place)

    with record_function("cache read"):
        list(cores.map(copy, wanted.split(PAGES_AT_ONCE), block.split(PAGES_AT_ONCE)))
    return Decoded(rows, [block.view(-1)])


def write(decoded: Decoded, place: Tensor, cores: Executor) -> np.ndarray:
    """Pack the images into `place`, and wait for that: other streams and ranks will read it."""
    if not decoded.blocks[0].is_cuda:
        return decoded.packed_into(place).rows
    packed = decoded.packed_into(place if place.is_cuda else decoded.new_block())
    arrived = packed.blocks[0].to(place.device, non_blocking=True)  # in pinned memory, if it moves
    wait_for_stream(packed.blocks[0].device)
    if not place.is_cuda:  # memory is slow the first time that it is written, so `cores` share this
        list(cores.map(Tensor.copy_, place.split(WRITE_AT_ONCE), arrived.split(WRITE_AT_ONCE)))
    return packed.rows


def budget(
    device: torch.device, budget_gb: float | None, needed: int, host: HostMemory, room: float
) -> int:
    """Return the bytes for a cache on `device`. Ranks that share `host` get the same answer.

    `room` is what the model leaves of a GPU's memory.
    """
    if device.type == "cpu":  # half is left for batches in flight, and for the files' page cache
        free, safe = host.free, host.free / 2
    else:
        free = torch.cuda.mem_get_info(device)[0] // machine.Sharing.ranks_on_gpu
        safe = room * 3 / 4
    if budget_gb is None:
        return int(min(max(safe, 0), 1.5 * needed + GB / 4))  # `needed` is only an estimate
    if budget_gb * GB > free:
        raise UserError(
            f"loader.budget_gb={budget_gb}, but only {free / GB:.1f} GB of {device.type} memory "
            "are free. Lower it, or leave it out."
        )
    return int(budget_gb * GB)
