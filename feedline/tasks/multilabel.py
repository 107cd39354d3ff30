"""Several labels for each image. Each is present or not, whatever the others are."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.tasks import Task, metrics


@dataclass
class MultiLabel(Task):
    outputs: int
    label_smoothing: float = 0.0
    weights: Tensor | None = None  # of each label's positives
    score_names = "loss", "map", "f1"
    output_ndim = 2

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets + self.label_smoothing * (0.5 - targets)
        return F.binary_cross_entropy_with_logits(outputs.float(), targets, pos_weight=self.weights)

    def balance(self, labels: np.ndarray, device: torch.device) -> None:
        """Make each label's positives together weigh as much as its negatives."""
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
