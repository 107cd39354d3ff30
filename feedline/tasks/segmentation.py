"""Semantic segmentation: a class for each pixel, scored by the mean intersection over union."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feedline import keys
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.masks import IGNORE
from feedline.errors import UserError
from feedline.tasks import BUILT_IN_FORWARDS, Task

PREVIEW = 64  # the side of the predictions that are kept for the report


@keys.checked
class Segmentation(Task):
    score_names = "loss", "miou", "dice", "pixel_accuracy"
    output_ndim = 4
    per_pixel = True
    weights: Tensor | None = None  # by class

    def __init__(self, dataset: Dataset, dice: keys.Amount = 0.0) -> None:
        has_mask = dataset.has_mask
        if not dataset.classes or ("train" in dataset.sources and not has_mask):
            raise UserError("task=segmentation needs masks, and their classes: see data=masks.")
        if has_mask and "target" in dataset.names:
            raise UserError('task=segmentation scores masks. Give the field "target" another name.')
        self.classes, self.outputs, self.dice = dataset.classes, len(dataset.classes), dice

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return [N, classes, H, W]. torchvision's models give a dict, and many a smaller map."""
        if isinstance(batch.images, list):
            raise UserError("task=segmentation takes one view. Leave augment.views out.")
        outputs: Any = model(batch.images)
        outputs = outputs["out"] if isinstance(outputs, dict) else outputs
        if outputs.ndim != 4:
            raise UserError("task=segmentation needs a model that gives a map, such as model=unet.")
        if outputs.shape[2:] != (size := batch.images.shape[2:]):
            outputs = F.interpolate(outputs, size, mode="bilinear")
        return outputs

    def loss(self, outputs: Tensor, masks: Tensor) -> Tensor:
        each = losses(outputs, masks, self.weights)
        if self.dice:
            each = each + self.dice * dice_losses(outputs, masks)
        return each.mean()

    def balance(self, labels: np.ndarray, device: torch.device) -> None:
        """Give every class the same total weight in the loss. `labels` counts each one's pixels."""
        seen = labels[labels > 0]
        weights = seen.mean() / labels.clip(seen.min())
        self.weights = torch.tensor(weights, dtype=torch.float32, device=device)

    def scores(self, outputs: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """Count each image's pixels by class. The counts add up exactly over batches and ranks."""
        predicted, labelled = outputs.argmax(dim=1), masks != IGNORE

        def count(classes: Tensor, where: Tensor) -> Tensor:
            totals = classes.new_zeros(len(classes), self.outputs)
            return totals.scatter_add_(1, (classes * where).flatten(1), where.flatten(1).long())

        return {
            "loss": losses(outputs, masks),
            "_hits": count(masks, predicted == masks),
            "_actual": count(masks, labelled),
            "_said": count(predicted, labelled),
            "_preview": self.preview(predicted),
        }

    @property
    def takes_bands(self) -> bool:
        """Whether `scores` and `predictions` may get an image in bands of rows, to save memory.

        The bands' counts are added, and their means averaged. That may not suit a subclass's own.
        """
        own, ours = type(self), Segmentation
        return (own.scores, own.predictions) == (ours.scores, ours.predictions)

    def preview(self, predicted: Tensor) -> Tensor:
        """Shrink [N, H, W] classes for the report."""
        return F.interpolate(predicted[:, None].byte(), PREVIEW, mode="nearest-exact")[:, 0]

    def totals(self, kept: dict[str, np.ndarray]) -> dict[str, float]:
        """Return the means, and each class's scores. One never labelled or predicted has none."""
        hits, actual, said = (kept[name].sum(axis=0) for name in ("_hits", "_actual", "_said"))
        if not (seen := np.flatnonzero(actual + said)).size:
            raise UserError(f"Every pixel of the validation masks is {IGNORE}, which is ignored.")
        iou = {f"iou/{self.classes[k]}": hits[k] / (actual[k] + said[k] - hits[k]) for k in seen}
        dice = {f"dice/{self.classes[k]}": 2 * hits[k] / (actual[k] + said[k]) for k in seen}
        means = {
            "miou": np.mean(list(iou.values())),
            "dice": np.mean(list(dice.values())),
            "pixel_accuracy": hits.sum() / actual.sum(),
        }
        return {name: float(100 * share) for name, share in (means | iou | dice).items()}

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"mask": outputs.argmax(dim=1).to(torch.uint8)}

    def merit(self, scores: dict[str, float]) -> float:
        return scores["miou"]


BUILT_IN_FORWARDS.add(Segmentation.forward)


def losses(outputs: Tensor, masks: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return [N]: each image's mean over its labelled pixels, so that no rank weighs more."""
    each = F.cross_entropy(outputs, masks, weights, ignore_index=IGNORE, reduction="none")
    return each.sum(dim=(1, 2)) / (masks != IGNORE).sum(dim=(1, 2)).clamp(min=1)


def dice_losses(outputs: Tensor, masks: Tensor) -> Tensor:
    """Return [N]: 1 less the soft Dice score, averaged over the classes that each image has."""
    chances = outputs.float().softmax(dim=1) * (masks != IGNORE)[:, None]
    truth = masks[:, None] == torch.arange(outputs.shape[1], device=masks.device)[:, None, None]
    hits, actual, said = (each.sum(dim=(2, 3)) for each in (chances * truth, truth, chances))
    missed = (1 - 2 * hits / (actual + said).clamp(min=1)) * (actual > 0)
    return missed.sum(dim=1) / (actual > 0).sum(dim=1).clamp(min=1)
