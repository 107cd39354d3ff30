"""What the model is asked to do: its outputs, its loss and how it is scored."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.dataset import Dataset
from feedline.errors import UserError


class Task(Protocol):
    outputs: int  # the size of the model's head

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the batch."""

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Figures per sample, [N] each, whose means validation reports. One must be "loss"."""

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        """Columns for predictions.csv, [N] or [N, K] each. One must be "predicted"."""

    def merit(self, scores: dict[str, float]) -> float:
        """best.pt is the checkpoint for which this is highest."""

    def random_targets(self, count: int) -> Tensor:
        """For steps that are only timed, or only warm things up."""


@dataclass
class Classification:
    outputs: int
    label_smoothing: float = 0.0

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, label_smoothing=self.label_smoothing)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        hits = outputs.topk(min(5, self.outputs)).indices == targets[:, None]
        return {
            "top1": 100.0 * hits[:, 0],
            "top5": 100.0 * hits.any(dim=1),
            "loss": F.cross_entropy(outputs, targets, reduction="none"),
        }

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        confidence, predicted = outputs.softmax(dim=1).max(dim=1)
        return {"predicted": predicted, "confidence": confidence}

    def merit(self, scores: dict[str, float]) -> float:
        return scores["top1"]

    def random_targets(self, count: int) -> Tensor:
        return torch.randint(self.outputs, (count,))


@dataclass
class Regression:
    outputs: int

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs.float(), targets)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        errors = outputs - targets
        return {"mae": errors.abs().mean(dim=1), "loss": errors.square().mean(dim=1)}

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"predicted": outputs}

    def merit(self, scores: dict[str, float]) -> float:
        return -scores["loss"]

    def random_targets(self, count: int) -> Tensor:
        return torch.randn(count, self.outputs)


BUILT_IN = Classification, Regression


def from_targets(dataset: Dataset, label_smoothing: float) -> Task:
    if isinstance(dataset.example_target, Tensor):
        return Regression(len(dataset.example_target))
    if not dataset.classes:
        raise UserError("The source's targets are class numbers, so its `classes` must name them.")
    return Classification(len(dataset.classes), label_smoothing)
