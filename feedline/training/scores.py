"""Adds up a task's figures for each sample into the scores of a whole split."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.utils._pytree import tree_map_only

from feedline import world
from feedline.data.batch import Batch
from feedline.data.loader import check_skipped
from feedline.data.tiles import Tiles
from feedline.errors import UserError
from feedline.logger import is_pictures
from feedline.tasks import Task, defines


class Scores:
    """Exact figures for a split: sums on each rank's device, which are joined once at the end."""

    def __init__(self, task: Task, cfg: DictConfig) -> None:
        self.task, self.max_skipped = task, cfg.data.max_skipped
        self.monitor, self.monitor_mode = cfg.monitor, cfg.monitor_mode
        self.by_evaluate = defines(task, "evaluate")
        self.sums: dict[str, Tensor] = {}
        self.skipped: set[str] = set()
        self.pictures: dict[str, Tensor] = {}  # the first of each name
        self.kept: dict[str, list[Any]] = {}  # by batch, for `totals` and the report
        self.counted: list[bool] = []  # for each row: false if it is a fallback sample
        self.means: dict[str, float] = {}  # these two are set by `join_ranks`
        self.rows: dict[str, Any] = {}  # all ranks' `kept`

    def add(self, outputs: Tensor, batch: Batch, **further: Tensor) -> None:
        """Add the task's scores for a batch, and any further figures per sample."""
        if not isinstance(batch, Tiles):
            self.add_figures(self.task.scores(outputs, batch.targets) | further, batch)
        elif batch.whole.add(outputs, **further):  # they are an image's last: see whole_images.py
            figures, _, image = batch.whole.results(batch)
            self.add_figures(figures, image)

    def add_figures(self, figures: dict[str, Any], batch: Batch) -> None:
        """Add what the task's `scores` or `evaluate` has returned for a batch."""
        for name, values in figures.items():
            is_kept = name.startswith("_")
            if is_pictures(values) and not is_kept:
                self.pictures.setdefault(name, values)
                continue
            if not (is_kept and isinstance(values, list)):
                values = torch.as_tensor(values)
            check_shape(name, values, batch.size)
            if is_kept:
                self.kept.setdefault(name, []).append(values)
                continue
            values = values.to(torch.float64, copy=True)
            for row in batch.skipped:  # a fallback is some other sample, and must not count twice
                values[row].zero_()
            self.sums[name] = values.sum() + self.sums.get(name, 0)
        self.counted += [row not in batch.skipped for row in range(batch.size)]
        self.skipped.update(batch.skipped.values())

    def join_ranks(self) -> None:
        """Add up all ranks' figures into `means`. Every rank calls it, even one with no samples."""
        mine = {name: total.item() for name, total in self.sums.items()}
        mine["count"] = sum(self.counted)
        self.skipped = set().union(*world.gather(self.skipped))
        totals: Counter[str] = Counter()
        for sums in world.gather(mine):
            totals.update(sums)
        if not (count := totals.pop("count")):
            raise UserError("No file could be read. Try data.on_error=raise to see why.")
        check_skipped(len(self.skipped), count + len(self.skipped), "val", self.max_skipped)
        self.means = {name: total / count for name, total in totals.items()}
        self.rows = self.joined()
        if self.rows:
            self.means |= {name: float(x) for name, x in self.task.totals(self.rows).items()}
        self.means["count"] = count

    def joined(self) -> dict[str, Any]:
        """Gather what all ranks have kept, in the split's order, with each row's "_index" there."""
        own = {name: on_host(batches)[self.counted] for name, batches in self.kept.items()}
        if own:
            own["_index"] = world.rank() + world.size() * np.flatnonzero(self.counted)
        if not (shares := [share for share in world.gather(own) if share]):  # a rank may have none
            return {}
        order = np.concatenate([share["_index"] for share in shares]).argsort()
        rows = {name: np.concatenate([each[name] for each in shares])[order] for name in shares[0]}
        return {name: x.tolist() if x.dtype == object else x for name, x in rows.items()}

    @property
    def loss(self) -> float:
        """The validation loss, which a scheduler may follow."""
        if "loss" not in self.means:
            raise UserError(
                'The scheduler follows the validation "loss", and the task gives none. To follow '
                "the monitored score, start a run with ++scheduler.mode=max"
            )
        return self.means["loss"]

    @property
    def merit(self) -> float:
        """The number that picks best.pt: the higher, the better."""
        if self.monitor is None:
            return self.task.merit(self.means)
        check_monitor(self.monitor, [name for name in self.means if name != "count"])
        return self.means[self.monitor] * (-1 if self.monitor_mode == "min" else 1)


def check_shape(name: str, values: Tensor | list[Any], samples: int) -> None:
    """Refuse a figure that does not have one value, or one row if it is kept, for each sample."""
    shape = [len(values)] if isinstance(values, list) else list(values.shape)
    if shape[:1] != [samples] or not (name.startswith("_") or np.prod(shape) == samples):
        raise UserError(
            f'The score "{name}" has the shape {shape}, and needs one value for each sample: '
            f'[{samples}]. Give a loss reduction="none". To keep more for `totals`, begin the '
            "name with _."
        )


def on_host(batches: list[Any]) -> np.ndarray:
    """Join the batches' tensors into an array, or their lists into an array of objects."""
    if isinstance(batches[0], list):
        entries = (tree_map_only(Tensor, Tensor.cpu, each) for each in chain(*batches))
        return np.fromiter(entries, object)
    joined = torch.cat(batches).cpu()
    return (joined.float() if joined.dtype == torch.bfloat16 else joined).numpy()


def check_monitor(monitor: str, names: Sequence[str]) -> None:
    """Refuse a `monitor` that is not among the scores' names."""
    if monitor not in names:
        why = " It needs two classes, and samples of both in validation." * (monitor == "auroc")
        raise UserError(
            f"monitor={monitor} is not one of this run's scores: {', '.join(names)}.{why}"
        )
