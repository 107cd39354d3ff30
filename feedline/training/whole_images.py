"""Scores and predicts a class for each pixel at each image's own size, as papers do.

The loop's `validate` gets an image's tiles as ordinary batches, and its `scores.add` hands the
outputs to the WholeImage that those batches carry.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from feedline.data.augment import Augment
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.loader import Loader
from feedline.data.masks import IGNORE
from feedline.data.tiles import Mosaic, Tiles
from feedline.tasks import Task, defines

Figures = dict[str, Tensor]


def takes_whole_images(task: Task, dataset: Dataset) -> bool:
    """Return whether the task gets whole images. One with `evaluate` scores in its own way."""
    return task.per_pixel and not (dataset.has_mask and defines(task, "evaluate"))


def final_batches(task: Task, loader: Loader) -> Iterator[Batch]:
    """Yield this rank's batches for the test score, mode=eval or mode=predict."""
    feed = loader.feed
    if not takes_whole_images(task, feed.dataset):
        yield from loader.batches()
        return
    augment = feed.make_augment()
    for job in feed.plan.val_jobs():
        for index in job.indices.tolist():
            yield from WholeImage(task, feed.dataset, index).batches(augment, loader.batch_size)


class WholeImage:
    """Collects a Segmentation's scores and predictions for one image, a band of rows at a time."""

    def __init__(self, task: Any, dataset: Dataset, index: int) -> None:
        self.task, self.mosaic, self.row = task, Mosaic(dataset, index), 0
        self.held: list[Tensor] = []  # bands that have yet to be scored
        self.further: list[Figures] = []  # by batch of tiles
        self.scored: list[Figures] = []  # these three are by band
        self.predicted: list[Figures] = []
        self.labelled: list[int] = []

    def batches(self, augment: Augment, batch_size: int) -> Iterator[Tiles]:
        """Yield the image's tiles, on the device and ready for the model."""
        for batch, job in self.mosaic.batches(batch_size):
            yield Tiles(**vars(augment(batch.to(augment.device), job)), whole=self)

    def add(self, outputs: Tensor, **further: Tensor) -> bool:
        """Take the next tiles' outputs, and any figures for each. Return whether those were all."""
        self.further.append(further)
        for band in self.mosaic.add(outputs):
            if self.task.takes_bands:
                self.score(band)
            else:
                self.held.append(band)
        if (is_done := self.mosaic.taken == len(self.mosaic.tiles)) and self.held:
            self.score(torch.cat(self.held, dim=2))
        return is_done

    def score(self, band: Tensor) -> None:
        """Predict the next rows, and score them if there is a mask."""
        first, self.row = self.row, self.row + band.shape[2]
        self.predicted.append(self.task.predictions(band))
        if self.mosaic.mask is not None:
            mask = self.mosaic.mask[None, first : self.row]
            self.labelled.append(int((mask != IGNORE).sum()))
            self.scored.append(self.task.scores(band, mask.to(band.device).long()))

    def results(self, last: Tiles) -> tuple[Figures, Figures, Batch]:
        """Return the task's scores and its predictions, with a batch of one that they are for."""
        predictions, figures = self.predicted[0], {}
        if self.predicted[1:]:
            predictions = {name: torch.cat(each, dim=1) for name, each in by_name(self.predicted)}
        for name, each in by_name(self.further):
            figures[name] = torch.cat(each).float().mean(dim=0, keepdim=True)
        for name, each in by_name(self.scored):
            if len(each) == 1:
                figures[name] = each[0]
            elif name == "_preview":
                figures[name] = self.task.preview(predictions["mask"])
            elif name.startswith("_"):
                figures[name] = torch.stack(each).sum(dim=0)
            else:
                shares = torch.tensor(self.labelled) / max(sum(self.labelled), 1)
                figures[name] = shares.to(each[0]) @ torch.stack(each)
        return figures, predictions, replace(last, images=last.images[:1])


def by_name(parts: list[Figures]) -> list[tuple[str, list[Tensor]]]:
    """Return each name with its values in all the parts."""
    return [(name, [part[name] for part in parts]) for name in (parts[0] if parts else ())]
