"""The triplet loss, over all of a batch (Hermans et al., 2017): a class should lie together.

    python train.py --config-dir examples/conf experiment=triplets

It shows a sampler that puts K images of each of P classes into a batch, and a score that compares
every validation image with all the others.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Sampler

import feedline
from feedline.data.dataset import Dataset
from feedline.tasks import Task


class PKSampler(Sampler[int]):
    """Orders an epoch so that each batch has `k` images of each of its classes.

    Feedline seeds the global generators for each epoch, and gives each rank a slice of each batch.
    """

    def __init__(self, labels: np.ndarray, batch_size: int, k: int) -> None:
        self.members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self.p, self.k, self.batches = batch_size // k, k, len(labels) // batch_size
        if batch_size % k or not 2 <= self.p <= len(self.members):
            raise ValueError(f"batch_size must be {k} times from 2 to {len(self.members)} classes.")

    def __iter__(self) -> Iterator[int]:
        for _ in range(self.batches):
            for label in np.random.choice(len(self.members), self.p, replace=False):
                members = self.members[label]
                yield from np.random.choice(members, self.k, replace=len(members) < self.k)


class Triplets(Task):
    def __init__(self, dataset: Dataset, embedding: int, margin: float) -> None:
        self.outputs, self.margin = embedding, margin

    def forward(self, model: nn.Module, batch: feedline.Batch) -> Tensor:
        return F.normalize(model(batch.images).float())

    def step(self, model: nn.Module, batch: feedline.Batch) -> dict[str, Tensor]:
        """Push each anchor's negatives past its positives, within this rank's slice."""
        points = self.forward(model, batch)
        distances = (points[:, None] - points).square().sum(dim=2)
        alike = batch.targets[:, None] == batch.targets
        positive = alike & ~torch.eye(batch.size, dtype=torch.bool, device=alike.device)
        # Both are [anchor, positive, negative].
        is_triplet = positive[:, :, None] & ~alike[:, None]
        losses = is_triplet * F.relu(distances[:, :, None] - distances[:, None] + self.margin)
        active = (losses > 0).sum()  # the others would only dilute the mean
        return {"loss": losses.sum() / active.clamp(min=1), "active": active / is_triplet.sum()}

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"embedding": outputs}

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"_embedding": outputs, "_class": targets}  # kept for `totals`

    def totals(self, kept: dict[str, Any]) -> dict[str, float]:
        """Score how often an image's nearest neighbour, in the whole split, has its class."""
        points, nearest = torch.from_numpy(kept["_embedding"]), []
        for rows in torch.arange(len(points)).split(256):
            distances = torch.cdist(points[rows], points)
            nearest += distances.scatter(1, rows[:, None], torch.inf).argmin(dim=1).tolist()
        return {"recall_at_1": 100 * (kept["_class"][nearest] == kept["_class"]).mean()}
