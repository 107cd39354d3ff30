"""balance=sampling: a plan under which every class comes equally often."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.data.dataset import Dataset
from feedline.data.plan import Job, Plan, shuffled
from feedline.data.sources.tags import Tags
from feedline.errors import UserError
from feedline.logs import log


def labels_of(dataset: Dataset) -> Any:
    """The training targets: [N] class numbers, with -1 for a bad file; or [N, K], without those."""
    if dataset.example_target is None or np.ndim(dataset.example_target) > 1:
        raise UserError("balance needs a class, or labels, for each whole sample. Leave it out.")
    source, targets = dataset.sources["train"], {}
    if isinstance(labels := getattr(source, "labels", None), np.ndarray | Tags):
        return labels
    log.info("Reading all the training samples, to count their classes.")
    for index in range(len(source)):
        try:
            sample = source.read(index)
            targets[index] = np.asarray(sample["target"] if isinstance(sample, dict) else sample[1])
        except Exception:
            dataset.decode("train", index)  # which names the file, unless bad ones are skipped
    if np.ndim(dataset.example_target):
        return np.array(list(targets.values()))
    return np.array([targets.get(index, -1) for index in range(len(source))])


@dataclass(frozen=True, eq=False)
class BalancedPlan(Plan):
    """An epoch is as long as before. It is still a pure function of the seed and its number."""

    labels: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if self.labels.ndim != 1:
            raise UserError("balance=sampling needs one class for each image. Try balance=loss.")

    def order(self, epoch: int) -> np.ndarray:
        """Each class fills an equal part, from its samples in a random order, over and over."""
        samples = super().order(epoch)
        samples = samples[self.labels[samples] >= 0]  # a bad sample may have no class
        samples = samples[np.argsort(self.labels[samples], kind="stable")]
        _, starts, counts = np.unique(self.labels[samples], return_index=True, return_counts=True)
        turn, which = np.divmod(shuffled(self.train_size, "balance", self.seed, epoch), len(counts))
        return samples[starts[which] + turn % counts[which]]

    def train_jobs(self, start: int, stop: int) -> Iterator[Job]:
        """A rare sample comes often in an epoch, so the step, not the epoch, seeds its draws."""
        for step, job in enumerate(super().train_jobs(start, stop), start):
            yield Job("train", step, job.indices)
