"""What the model is asked to do: its outputs, its loss and how it is scored."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.data.dataset import Dataset
from feedline.errors import UserError
from feedline.training import metrics


class Task(Protocol):
    outputs: int  # the size of the model's head

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the batch."""

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Figures per sample, [N] each, whose means validation reports. One must be "loss".

        A name that begins with _ is not averaged. Its values, for the whole validation set, go to
        the task's `totals` method, if it has one.
        """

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
    weights: Tensor | None = None  # by class

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.weights is None:
            return F.cross_entropy(outputs, targets, label_smoothing=self.label_smoothing)
        # Not divided by the batch's own weights, which would differ from rank to rank.
        each = F.cross_entropy(
            outputs, targets, reduction="none", label_smoothing=self.label_smoothing
        )
        if targets.ndim == 2:  # mixed
            return ((targets * self.weights).sum(dim=1) * each).mean()
        return (self.weights[targets] * each).mean()

    def balance(self, labels: np.ndarray, device: torch.device) -> None:
        """balance=loss: every class gets the same total weight."""
        counts = np.bincount(labels[labels >= 0], minlength=self.outputs)
        weights = counts.sum() / np.count_nonzero(counts) / counts.clip(1)
        self.weights = torch.tensor(weights, dtype=torch.float32, device=device)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        likeliest = outputs.topk(min(5, self.outputs)).indices
        hits = likeliest == targets[:, None]
        return {
            "top1": 100.0 * hits[:, 0],
            "top5": 100.0 * hits.any(dim=1),
            "loss": F.cross_entropy(outputs, targets, reduction="none"),
            "_predicted": likeliest[:, 0],
            "_target": targets,
            "_confidence": outputs.softmax(dim=1).amax(dim=1),
            "_margin": outputs[:, -1] - outputs[:, 0],
        }

    def totals(self, kept: dict[str, np.ndarray]) -> dict[str, float]:
        target, predicted = kept["_target"], kept["_predicted"]
        hits, actual, said = metrics.class_counts(target, predicted, self.outputs)
        found = {
            "f1": metrics.macro_f1(hits, actual, said),
            "balanced_accuracy": metrics.balanced_accuracy(hits, actual),
        }
        if self.outputs == 2 and actual.all():
            found["auroc"] = metrics.auroc(kept["_margin"], target == 1)
        return found

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        confidence, predicted = outputs.softmax(dim=1).max(dim=1)
        return {"predicted": predicted, "confidence": confidence}

    def merit(self, scores: dict[str, float]) -> float:
        return scores["top1"]

    def random_targets(self, count: int) -> Tensor:
        return torch.randint(self.outputs, (count,))


@dataclass
class MultiLabel:
    """Each label is present or not, whatever the others are."""

    outputs: int
    label_smoothing: float = 0.0
    weights: Tensor | None = None  # of each label's positives

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets + self.label_smoothing * (0.5 - targets)
        return F.binary_cross_entropy_with_logits(outputs.float(), targets, pos_weight=self.weights)

    def balance(self, labels: np.ndarray, device: torch.device) -> None:
        """balance=loss: a label's positives together weigh as much as its negatives."""
        positives = labels.sum(axis=0, dtype=float)
        weights = (len(labels) - positives).clip(1) / positives.clip(1)
        self.weights = torch.tensor(weights, dtype=torch.float32, device=device)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        losses = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return {"loss": losses.mean(dim=1), "_outputs": outputs, "_present": targets > 0.5}

    def totals(self, kept: dict[str, np.ndarray]) -> dict[str, float]:
        outputs, present = kept["_outputs"], kept["_present"]
        counts = metrics.label_counts(present, outputs)
        each = [
            metrics.average_precision(*pair) for pair in zip(outputs.T, present.T) if pair[1].any()
        ]
        return {"map": float(np.mean(each or [0])), "f1": metrics.macro_f1(*counts)}

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"predicted": outputs.sigmoid()}

    def merit(self, scores: dict[str, float]) -> float:
        return scores["map"]

    def random_targets(self, count: int) -> Tensor:
        return torch.randint(2, (count, self.outputs)).float()


@dataclass
class Regression:
    outputs: int
    scale: Tensor | None = None  # [2, K]: the targets' means and deviations, which the loss removes

    def to(self, device: torch.device) -> None:
        self.scale = None if self.scale is None else self.scale.to(device)

    def in_own_units(self, outputs: Tensor) -> Tensor:
        return outputs if self.scale is None else self.scale[0] + self.scale[1] * outputs

    def standardised(self, targets: Tensor) -> Tensor:
        return targets if self.scale is None else (targets - self.scale[0]) / self.scale[1]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs.float(), self.standardised(targets))

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        errors = self.in_own_units(outputs) - targets
        loss = (outputs - self.standardised(targets)).square().mean(dim=1)
        own = {} if self.scale is None else {"mse": errors.square().mean(dim=1)}
        kept = {"_estimate": self.in_own_units(outputs), "_amount": targets}
        return {"mae": errors.abs().mean(dim=1), "loss": loss} | own | kept

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"predicted": self.in_own_units(outputs)}

    def merit(self, scores: dict[str, float]) -> float:
        return -scores["loss"]

    def random_targets(self, count: int) -> Tensor:
        noise = torch.randn(count, self.outputs)
        return noise if self.scale is None else self.in_own_units(noise.to(self.scale.device))


BUILT_IN = Classification, MultiLabel, Regression


def from_targets(dataset: Dataset, label_smoothing: float) -> Task:
    """task=auto."""
    if not isinstance(dataset.example_target, Tensor):
        return classification(dataset, label_smoothing)
    labels = getattr(dataset.survey.source, "labels", None)
    if isinstance(labels, np.ndarray) and labels.dtype == np.uint8:
        raise UserError(f"The images have {labels.shape[1]} yes-or-no labels. Add task=multilabel.")
    return regression(dataset)


def classification(dataset: Dataset, label_smoothing: float) -> Task:
    if isinstance(dataset.example_target, Tensor):
        raise UserError("task=classification needs class numbers, and these targets are floats.")
    if not dataset.classes:
        raise UserError("The source's targets are class numbers, so its `classes` must name them.")
    return Classification(len(dataset.classes), label_smoothing)


def multilabel(dataset: Dataset, label_smoothing: float) -> Task:
    target = dataset.example_target
    if not isinstance(target, Tensor) or not ((target >= 0) & (target <= 1)).all():
        raise UserError("task=multilabel needs a row of 0s and 1s for each image: see data=table.")
    return MultiLabel(len(target), label_smoothing)


def regression(dataset: Dataset) -> Task:
    if not isinstance(dataset.example_target, Tensor):
        raise UserError("task=regression needs float targets, and these are classes.")
    scale = torch.tensor(dataset.target_scale) if dataset.target_scale else None
    return Regression(len(dataset.example_target), scale)
