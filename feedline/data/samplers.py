"""Turns any torch Sampler into a function of the epoch, so that a run can start at any step."""

import copy
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Sampler, WeightedRandomSampler

from feedline.data.plan import random_bits, shuffled
from feedline.data.seeding import generators_in, seeded
from feedline.errors import UserError


class Orders:
    """A sampler's order for each epoch, which every rank works out for itself.

    `data` is the data set, and whatever else is too large to copy with the sampler.
    """

    def __init__(self, sampler: Iterable[Any], seed: int, data: Sized, *shared: Any) -> None:
        if getattr(sampler, "num_replicas", 1) > 1:
            raise UserError(
                f"{type(sampler).__name__} gives only one rank's share, and Feedline shares the "
                "order out itself. Give it num_replicas=1 and rank=0, or leave it out."
            )
        if isinstance(sampler, WeightedRandomSampler) and len(sampler.weights) != len(data):
            raise UserError(
                f"The sampler has {len(sampler.weights):,} weights, and needs one for each of the "
                f"{len(data):,} training samples. balance=sampling makes the classes equal."
            )
        self.sampler, self.seed, self.data, self.shared = sampler, seed, data, shared
        self.known = {0: self.draw(0)}
        self.length = len(self.known[0])
        if not np.array_equal(self.known[0], self.draw(0)):
            raise UserError(
                f"{type(sampler).__name__} gives another order each time, so ranks and resumed "
                "runs would disagree. Have it draw from the global generators, or from one that "
                "it keeps in an attribute: Feedline seeds those for each epoch."
            )

    def __getitem__(self, epoch: int) -> np.ndarray:
        order = self.known[epoch] if epoch in self.known else self.draw(epoch)
        if len(order) != self.length:
            raise UserError(
                f"The sampler gave {self.length:,} indices for epoch 0, and {len(order):,} for "
                f"epoch {epoch}. Every epoch needs the same number."
            )
        return order

    def prepare(self, epochs: range) -> None:
        """Keep these epochs' orders ready, and no others.

        The loop's thread calls this. A loader's thread would share the global generators with the
        training step while it drew an order.
        """
        self.known = {epoch: self[epoch] for epoch in epochs}

    def draw(self, epoch: int) -> np.ndarray:
        """Run a copy of the sampler, so that what it changes in itself reaches no later epoch."""
        sampler = copy.deepcopy(self.sampler, {id(x): x for x in (self.data, *self.shared)})
        own = [g for x in vars(sampler).values() if x is not self.data for g in generators_in(x)]
        with seeded(random_bits(np.array([epoch]), "sampler", self.seed).item(), own):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            indices = [each.tolist() if isinstance(each, Tensor) else each for each in sampler]
        if not all(isinstance(k, int | np.integer) and 0 <= k < len(self.data) for k in indices):
            raise UserError(
                f"{type(sampler).__name__} must yield single indices, from 0 to "
                f"{len(self.data) - 1}. If it yields batches, have it `yield from` each one."
            )
        return np.array(indices, np.int64)


class BalancedSampler(Sampler[int]):
    """Fills an equal part of each epoch from each class, repeating its samples as needed."""

    def __init__(self, labels: np.ndarray, seed: int) -> None:
        if labels.ndim != 1:
            raise UserError("balance=sampling needs one class for each image. Try balance=loss.")
        self.labels, self.seed, self.epoch = labels, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        labels, key = self.labels, (self.seed, self.epoch)
        samples = shuffled(len(labels), "order", *key)
        samples = samples[labels[samples] >= 0]  # a bad sample may have no class
        samples = samples[np.argsort(labels[samples], kind="stable")]
        _, starts, counts = np.unique(labels[samples], return_index=True, return_counts=True)
        turn, which = np.divmod(shuffled(len(labels), "balance", *key), len(counts))
        return iter(samples[starts[which] + turn % counts[which]].tolist())
