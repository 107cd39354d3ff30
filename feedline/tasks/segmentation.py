"""Semantic segmentation: a class for each pixel, scored by the mean intersection over union."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.masks import IGNORE
from feedline.errors import UserError
from feedline.tasks import BUILT_IN_FORWARDS, Task

PREVIEW = 64  # the side of the predictions that are kept for the report


class Segmentation(Task):
    output_ndim = 4

    def __init__(self, dataset: Dataset) -> None:
        has_mask = dataset.has_mask
        if not dataset.classes or ("train" in dataset.sources and not has_mask):
            raise UserError("task=segmentation needs masks, and their classes: see data=masks.")
        if has_mask and "target" in dataset.names:
            raise UserError('task=segmentation scores masks. Give the field "target" another name.')
        self.outputs = len(dataset.classes)

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return [N, classes, H, W]. torchvision's models give a dict, and many a smaller map."""
        if isinstance(batch.images, list):
            raise UserError("task=segmentation takes one view. Leave augment.views out.")
        outputs: Any = model(batch.images)
        outputs = outputs["out"] if isinstance(outputs, dict) else outputs
        if outputs.ndim != 4:
            raise UserError(
                "task=segmentation needs a model that gives a map, such as model=lraspp."
            )
        if outputs.shape[2:] != (size := batch.images.shape[2:]):
            outputs = F.interpolate(outputs, size, mode="bilinear")
        return outputs

    def loss(self, outputs: Tensor, masks: Tensor) -> Tensor:
        return losses(outputs, masks).mean()

    def scores(self, outputs: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """Count each image's pixels by class. The counts add up exactly over batches and ranks."""
        predicted, labelled = outputs.argmax(dim=1), masks != IGNORE

        def count(classes: Tensor, where: Tensor) -> Tensor:
            totals = classes.new_zeros(len(classes), self.outputs)
            return totals.scatter_add_(1, (classes * where).flatten(1), where.flatten(1).long())

        preview = F.interpolate(
            predicted[:, None].float(), (PREVIEW, PREVIEW), mode="nearest-exact"
        )
        return {
            "loss": losses(outputs, masks),
            "_hits": count(masks, predicted == masks),
            "_actual": count(masks, labelled),
            "_said": count(predicted, labelled),
            "_preview": preview[:, 0].byte(),
        }

    def totals(self, kept: dict[str, np.ndarray]) -> dict[str, float]:
        """Return mIoU and pixel accuracy. A class never labelled or predicted is left out."""
        hits, actual, said = (kept[name].sum(axis=0) for name in ("_hits", "_actual", "_said"))
        if not (union := actual + said - hits).any():
            raise UserError(f"Every pixel of the validation masks is {IGNORE}, which is ignored.")
        return {
            "miou": float(100 * (hits[union > 0] / union[union > 0]).mean()),
            "pixel_accuracy": float(100 * hits.sum() / actual.sum()),
        }

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"mask": outputs.argmax(dim=1).to(torch.uint8)}

    def merit(self, scores: dict[str, float]) -> float:
        return scores["miou"]


BUILT_IN_FORWARDS.add(Segmentation.forward)


def losses(outputs: Tensor, masks: Tensor) -> Tensor:
    """Return [N]: each image's mean over its labelled pixels, so that no rank weighs more."""
    each = F.cross_entropy(outputs, masks, ignore_index=IGNORE, reduction="none")
    return each.sum(dim=(1, 2)) / (masks != IGNORE).sum(dim=(1, 2)).clamp(min=1)
