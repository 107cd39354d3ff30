"""SimCLR (Chen et al., 2020): two views of one image should be nearer than those of any other.

The model's output is the embedding. The loss sees it through a small projection of the task's own.
Labels, if there are any, serve only to score the embeddings.
"""

from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from feedline import keys, world
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.errors import UserError
from feedline.tasks import Task

PAIRS_AT_ONCE = 1 << 24  # of validation samples. Their likenesses take 128 MB


class AllGather(torch.autograd.Function):
    """Joins all ranks' rows. Each rank gets back the sum of their gradients for its own."""

    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        shares = [torch.empty_like(own) for _ in range(world.size())]
        dist.all_gather(shares, own)
        return torch.cat(shares)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        dist.all_reduce(total := gradient.clone(memory_format=torch.contiguous_format))
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def layer(inputs: int, outputs: int) -> list[nn.Module]:
    """Return the modules of one inner layer of the projection."""
    norm = nn.BatchNorm1d(outputs, track_running_stats=False)  # it serves only in training
    return [nn.Linear(inputs, outputs, bias=False), norm, nn.GELU()]


@keys.checked
class SimCLR(Task, nn.Module):
    output_ndim = 2

    def __init__(
        self,
        dataset: Dataset,
        embedding: keys.Width,
        hidden: keys.Width,
        projection: keys.Width,
        temperature: keys.Positive,
        neighbours: keys.Count,
        decorrelation: keys.Amount = 0.0,
    ) -> None:
        super().__init__()
        self.outputs, self.temperature, self.neighbours = embedding, temperature, neighbours
        self.decorrelation = decorrelation
        self.has_merit = isinstance(dataset.example_target, int) and len(dataset.classes) != 1
        self.project = nn.Sequential(
            *layer(embedding, hidden), *layer(hidden, hidden), nn.Linear(hidden, projection)
        )

    def step(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        if not isinstance(views := batch["image"], list) or len(views) < 2:
            raise UserError("task=simclr needs two views of each image, or more: augment.views=2.")
        by_size = (torch.cat(list(alike)) for _, alike in groupby(views, lambda view: view.shape))
        own = torch.cat([model(images) for images in by_size]).float()  # [views x N, embedding]
        # The other ranks' samples are negatives too. They are gathered first, so that the
        # projection's batch norm sees the same at any number of ranks.
        everyones = AllGather.apply(own) if world.size() > 1 else own
        points = F.normalize(self.project(everyones).float())
        itself = torch.arange(len(own), device=own.device) + world.rank() * len(own)
        with torch.autocast(own.device.type, enabled=False):
            likeness = points.chunk(world.size())[world.rank()] / self.temperature @ points.T
            unit = F.normalize(everyones)
            # Large if a few directions rule the embeddings, and so drown the rest in any distance.
            overlap = (unit.T @ unit / len(unit)).square().sum()
        chances = likeness.scatter(1, itself[:, None], -torch.inf).log_softmax(dim=1)
        partners = torch.stack([itself.roll(k * batch.size) for k in range(1, len(views))], dim=1)
        return {"loss": self.decorrelation * overlap - chances.gather(1, partners).mean()}

    def scores(self, outputs: Tensor, targets: Tensor | None) -> dict[str, Tensor]:
        if targets is None or targets.ndim != 1 or targets.is_floating_point():
            return {"_embedding": outputs}
        return {"_embedding": outputs, "_class": targets}

    def totals(self, kept: dict[str, np.ndarray]) -> dict[str, float]:
        """Score the embeddings by comparing each validation sample with all the others.

        `knn` is how often its nearest neighbours vote for its class. `loss` is the negatives' part
        of the training loss, which falls as the embeddings spread out.
        """
        device = next(self.parameters()).device
        points = F.normalize(torch.as_tensor(kept["_embedding"], device=device).double())
        has_classes = len(np.unique(kept.get("_class", []))) > 1  # one alone would score 100
        classes = torch.as_tensor(kept["_class"]).to(device).long() if has_classes else None
        if len(points) < 2:
            raise UserError("task=simclr needs at least two validation samples.")
        crowding, right = 0.0, 0
        for rows in torch.arange(len(points), device=device).split(
            PAIRS_AT_ONCE // len(points) + 1
        ):
            likeness = (points[rows] @ points.T).scatter_(1, rows[:, None], -torch.inf)
            crowding += (likeness / self.temperature).logsumexp(dim=1).sum().item()
            if classes is not None:
                nearness, nearest = likeness.topk(min(self.neighbours, len(points) - 1))
                votes = nearness.new_zeros(len(rows), int(classes.max()) + 1)
                votes.scatter_add_(1, classes[nearest], (nearness / 0.07).exp())  # Wu et al., 2018
                right += int((votes.argmax(dim=1) == classes[rows]).sum())
        knn = {} if classes is None else {"knn": 100 * right / len(points)}
        return knn | {"loss": crowding / len(points)}

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"embedding": outputs}

    def merit(self, scores: dict[str, float]) -> float:
        return scores.get("knn", 0.0)  # without labels all tie, and best.pt is the latest
