"""Which samples each step takes, and the random numbers that go with each sample.

Nothing here has state. Random numbers are hashes of (seed, epoch, sample index), so they cannot
depend on the loader, the workers, the ranks or timing, and a run can start at any step.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np


def random_bits(counters: np.ndarray, *key: int | str) -> np.ndarray:
    """64 random bits per counter: SplitMix64's output at that position, seeded with `key`."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    x = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(int.from_bytes(digest, "little"))
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(indices: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """[len(indices), count] draws from [0, 1). A row depends on its own index and `key` alone."""
    counters = indices.astype(np.int64)[:, None] * count + np.arange(count)
    return (random_bits(counters, *key) >> np.uint64(11)) / 2.0**53


def shuffled(length: int, *key: int | str) -> np.ndarray:
    """A permutation. Unlike NumPy's own shuffle, it is sure to be the same in every version."""
    return np.argsort(random_bits(np.arange(length), *key))


@dataclass(frozen=True)
class Job:
    """One batch for one rank to load."""

    split: str  # "train" or "val"
    epoch: int
    indices: np.ndarray

    def distinct(self) -> "Job":
        """Each of its samples once, in the same order."""
        firsts = np.sort(np.unique(self.indices, return_index=True)[1])
        return replace(self, indices=self.indices[firsts])

    def without(self, indices: Any) -> "Job":
        return replace(self, indices=self.indices[~np.isin(self.indices, indices)])

    def parts(self, size: int) -> list["Job"]:
        """The same samples, as jobs of at most `size`."""
        starts = range(0, len(self.indices), size)
        return [replace(self, indices=self.indices[start : start + size]) for start in starts]


class BatchId(NamedTuple):
    """Where a batch stands in a run."""

    step: int
    val: int | None = None  # its number in the validation after that step; None for the step's own


@dataclass(frozen=True)
class Plan:
    train_size: int
    val_size: int
    batch_size: int  # global: all ranks together
    seed: int
    rank: int = 0
    world_size: int = 1
    last_step: int = 0
    validate_every: int = 1  # steps

    @property
    def steps_per_epoch(self) -> int:
        """A last, short batch is dropped. It holds other samples in each epoch."""
        return self.train_size // self.batch_size

    def order(self, epoch: int) -> np.ndarray:
        return shuffled(self.train_size, "order", self.seed, epoch)

    def train_jobs(self, start: int, stop: int) -> Iterator[Job]:
        """This rank's slice of each global batch, for `stop - start` steps."""
        order = np.empty(0)
        for step in range(start, stop):
            epoch, k = divmod(step, self.steps_per_epoch)
            if k == 0 or step == start:
                order = self.order(epoch)
            batch = order[k * self.batch_size : (k + 1) * self.batch_size]
            yield Job("train", epoch, batch.reshape(self.world_size, -1)[self.rank])

    def val_jobs(self) -> list[Job]:
        """This rank's share of the validation set. There is no padding, so it may be empty."""
        share = Job("val", 0, np.arange(self.rank, self.val_size, self.world_size))
        return share.parts(self.batch_size // self.world_size)

    def epoch_of(self, step: int) -> int:
        """Steps count from 1, and epochs from 0."""
        return (step - 1) // self.steps_per_epoch

    def validates_after(self, step: int) -> bool:
        return step > 0 and (step % self.validate_every == 0 or step == self.last_step)

    def jobs_from(self, place: BatchId) -> Iterator[tuple[BatchId, Job]]:
        """Every batch from that one to the end of the run, in the order that the loop asks."""
        start, first_val = place
        if first_val is None:
            start -= 1
        else:
            yield from self.validation(start)[first_val:]
        for step, job in enumerate(self.train_jobs(start, self.last_step), start + 1):
            yield BatchId(step), job
            if self.validates_after(step):
                yield from self.validation(step)

    def validation(self, step: int) -> list[tuple[BatchId, Job]]:
        return [(BatchId(step, number), job) for number, job in enumerate(self.val_jobs())]
