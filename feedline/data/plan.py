"""Which samples each step takes, and the random numbers that go with each sample.

Nothing here has state. Random numbers are hashes of (seed, epoch, sample index), so they cannot
depend on the loader, the workers, the ranks or timing, and a run can start at any step.
"""

import hashlib
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

AHEAD = 256  # steps, which is more than a loader works ahead


def random_bits(counters: np.ndarray, *key: int | str) -> np.ndarray:
    """Return 64 random bits per counter: SplitMix64's output there, seeded with `key`."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    x = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(int.from_bytes(digest, "little"))
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(indices: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """Draw [len(indices), count] numbers from [0, 1). A row depends only on its index and `key`."""
    counters = indices.astype(np.int64)[:, None] * count + np.arange(count)
    return (random_bits(counters, *key) >> np.uint64(11)) / 2.0**53


def shuffled(length: int, *key: int | str) -> np.ndarray:
    """Return a permutation. Unlike NumPy's own shuffle, it is the same in every version."""
    return np.argsort(random_bits(np.arange(length), *key))


@dataclass(frozen=True)
class Job:
    """One batch for one rank to load."""

    split: str  # "train" or "val"
    epoch: int
    indices: np.ndarray
    size: tuple[int, int] | None = None  # of its crops, if image_size_schedule sets that
    repeats: np.ndarray | None = None  # how often the batch has had each before, if any repeats

    @property
    def counters(self) -> np.ndarray:
        """What keys each sample's draws: its index, and another number each time it repeats."""
        return self.indices if self.repeats is None else self.indices + (self.repeats << 40)

    def rows(self, which: Any) -> "Job":
        repeats = None if self.repeats is None else self.repeats[which]
        return replace(self, indices=self.indices[which], repeats=repeats)

    def distinct(self) -> "Job":
        """Return a job that has each of these samples once, in the same order."""
        return self.rows(np.sort(np.unique(self.indices, return_index=True)[1]))

    def without(self, indices: Any) -> "Job":
        return self.rows(~np.isin(self.indices, indices))

    def only(self, indices: np.ndarray) -> "Job":
        """Return a job for some of these samples, each taken once, in this order."""
        return replace(self, indices=indices, repeats=None)

    def parts(self, size: int) -> list["Job"]:
        return [self.rows(slice(k, k + size)) for k in range(0, len(self.indices), size)]


def earlier_copies(indices: np.ndarray) -> np.ndarray | None:
    """Count, for each index, how often it has come before; or return None if none has."""
    order, counts = indices.argsort(kind="stable"), np.empty_like(indices)
    counts[order] = np.arange(len(indices)) - indices[order].searchsorted(indices[order])
    return counts if counts.any() else None


class BatchId(NamedTuple):
    """Names a batch by its place in a run."""

    step: int
    val: int | None = None  # its number in the validation after that step; None for the step's own


@dataclass(frozen=True)
class Plan:
    """Gives each rank its samples for each step, as a DistributedSampler does."""

    train_size: int  # the samples in an epoch
    val_size: int
    batch_size: int  # global: all ranks together
    seed: int
    rank: int = 0
    world_size: int = 1
    # These two only tell the workers what to load ahead. The loop may ask for any batch.
    last_step: int = sys.maxsize
    validate_every: int = 1  # steps
    orders: Any = None  # a sampler's Orders, in place of the shuffle
    repeats_differ: bool = True  # whether a sample that is twice in one batch gets two crops
    sizes: dict[int, tuple[int, int]] = field(default_factory=dict)  # by their first epochs

    @property
    def steps_per_epoch(self) -> int:
        """Count the whole batches. A last, short one is dropped."""
        return self.train_size // self.batch_size

    def order(self, epoch: int) -> np.ndarray:
        """Return the training samples' indices, in this epoch's order."""
        if self.orders:
            return self.orders[epoch]
        return shuffled(self.train_size, "order", self.seed, epoch)

    def prepare(self, step: int) -> None:
        """Have any sampler draw the orders that a loader may need once it has reached this step."""
        if self.orders:
            first, last = (k // self.steps_per_epoch for k in (step, step + AHEAD))
            self.orders.prepare(range(first, last + 1))

    def train_jobs(self, start: int, stop: int) -> Iterator[Job]:
        """Yield this rank's slice of each global batch, after step `start` and up to `stop`."""
        order, share = np.empty(0), self.batch_size // self.world_size
        for step in range(start, stop):
            epoch, k = divmod(step, self.steps_per_epoch)
            if k == 0 or step == start:
                order = self.order(epoch)
            batch = order[k * self.batch_size : (k + 1) * self.batch_size]
            size = self.sizes.get(max((first for first in self.sizes if first <= epoch), default=0))
            job = Job("train", epoch, batch, size)
            if self.orders:  # a sample may repeat in an epoch, so the step seeds its draws
                repeats = earlier_copies(batch) if self.repeats_differ else None
                job = Job("train", step, batch, size, repeats)
            yield job.rows(slice(self.rank * share, (self.rank + 1) * share))

    def val_jobs(self) -> list[Job]:
        """Return this rank's share of the validation set, which has no padding and may be empty.

        A rank that has a batch fewer than rank 0 halves its last, in case each holds a collective.
        """
        share = Job("val", 0, np.arange(self.rank, self.val_size, self.world_size))
        jobs = share.parts(self.batch_size // self.world_size)
        if 0 < len(jobs) < math.ceil(self.val_size / self.batch_size):
            jobs[-1:] = jobs[-1].parts(math.ceil(len(jobs[-1].indices) / 2))
        return jobs

    def validates_after(self, step: int) -> bool:
        return step % self.validate_every == 0 or step == self.last_step

    def jobs_from(self, first: BatchId) -> Iterator[tuple[BatchId, Job]]:
        """Yield every batch from that one on, in the order that the loop is expected to ask."""
        if first.val is not None:
            again = not self.train_size and self.last_step  # a validation loader on its own
            validation = self.validation(first.step)
            yield from islice(cycle(validation) if again else validation, first.val, None)
        start = first.step - (first.val is None)
        stop = self.last_step if first.step <= self.last_step else sys.maxsize
        for step, job in enumerate(self.train_jobs(start, stop), start + 1):
            yield BatchId(step), job
            if self.val_size and self.validates_after(step):
                yield from self.validation(step)

    def validation(self, step: int) -> list[tuple[BatchId, Job]]:
        return [(BatchId(step, number), job) for number, job in enumerate(self.val_jobs())]
