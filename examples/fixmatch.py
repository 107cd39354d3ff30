"""FixMatch (Sohn et al., 2020): learns from a few labelled images, and from many without labels.

    python train.py --config-dir examples/conf experiment=fixmatch

Where the model is sure of an unlabelled image, its answer becomes the label for a strongly
augmented view of that image. It shows a second data set, in a loader that the task holds.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Sampler

import feedline
from feedline.data.dataset import Dataset
from feedline.tasks.classification import Classification

WEAK, STRONG = {"pad": 4}, {"pad": 4, "trivial": True, "erase": 1.0}  # the two views


class FixMatch(Classification):
    """It validates and predicts as any classifier does."""

    def __init__(
        self,
        dataset: Dataset,
        unlabelled: str,
        batch_size: int,
        threshold: float,
        weight: float,
        seed: int,
    ) -> None:
        super().__init__(len(dataset.classes))
        self.threshold, self.weight = threshold, weight
        self.taken = 0  # unlabelled batches. Checkpoints save it, so that a run resumes exactly
        if "train" not in dataset.sources:  # the other modes need no unlabelled images
            return
        self.loader = feedline.Loader(
            unlabelled,
            batch_size // (dist.get_world_size() if dist.is_initialized() else 1),
            image_size=dataset.shape[1:],  # type: ignore[arg-type]
            scale=None,
            views=[WEAK, STRONG],
            mean=dataset.mean,
            std=dataset.std,
            seed=seed,
        )
        dataset.depends_on("task.unlabelled", self.loader.dataset)  # a resume refuses other images

    def step(self, model: nn.Module, batch: feedline.Batch) -> dict[str, Tensor]:
        weak, strong = next(self.loader.batches(self.taken)).to(batch.images.device).images
        self.taken += 1
        together = model(torch.cat([batch.images, weak, strong])).float()  # for any batch norm
        labelled, of_weak, of_strong = together.split([batch.size, len(weak), len(strong)])

        confidence, guesses = of_weak.detach().softmax(dim=1).max(dim=1)
        sure = confidence >= self.threshold
        agreement = (sure * F.cross_entropy(of_strong, guesses, reduction="none")).mean()
        loss = self.loss(labelled, batch.targets) + self.weight * agreement
        return {"loss": loss, "sure": sure.float().mean()}


class FewLabels(Sampler[int]):
    """Draws only from the first few images of each class, so that the others' labels go unused."""

    def __init__(self, labels: np.ndarray, per_class: int, length: int) -> None:
        firsts = [np.flatnonzero(labels == label)[:per_class] for label in np.unique(labels)]
        self.indices, self.length = np.concatenate(firsts), length

    def __iter__(self) -> Iterator[int]:
        return iter(np.random.choice(self.indices, self.length))
