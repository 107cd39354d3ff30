"""One class for each image."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.tasks import Task, metrics


@dataclass(eq=False)
class Classification(Task):
    outputs: int
    label_smoothing: float = 0.0
    weights: Tensor | None = None  # by class
    output_ndim = 2

    @property
    def score_names(self) -> list[str]:  # type: ignore[override]
        return ["top1", "top5", "loss", "f1", "balanced_accuracy", *["auroc"] * (self.outputs == 2)]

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
        """Give every class the same total weight in the loss."""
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
