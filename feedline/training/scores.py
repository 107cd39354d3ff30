"""Exact validation figures: sums on each rank's device, joined once at the end."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline import world
from feedline.data.batch import Batch
from feedline.errors import UserError
from feedline.training.inventory import check_skipped
from feedline.training.tasks import check_monitor

LOWER_IS_BETTER = "loss", "mae", "mse"


@dataclass
class Scores:
    task: Any
    monitor: str | None = None
    max_skipped: float = 1.0
    sums: dict[str, Tensor] = field(default_factory=dict)
    count: int = 0
    skipped: set[str] = field(default_factory=set)
    kept: dict[str, list[Tensor]] = field(default_factory=dict)  # for `totals`, and the report
    counted: list[bool] = field(default_factory=list)  # for each row of those
    means: dict[str, float] = field(default_factory=dict)  # these two are set by `join_ranks`
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # all ranks' `kept`

    def add(self, per_sample: dict[str, Tensor], batch: Batch) -> None:
        for name, values in per_sample.items():
            if name.startswith("_"):
                self.kept.setdefault(name, []).append(values)
                continue
            values = values.double()
            for row in batch.skipped:  # a stand-in is some other sample, and must not count twice
                values[row].zero_()
            self.sums[name] = values.sum() + self.sums.get(name, 0)
        if self.kept:
            self.counted += [row not in batch.skipped for row in range(batch.size)]
        self.count += batch.size - len(batch.skipped)
        self.skipped.update(batch.skipped.values())

    def join_ranks(self) -> None:
        """Every rank must call it, even one that had no samples."""
        mine = {name: total.item() for name, total in self.sums.items()} | {"count": self.count}
        self.skipped = set().union(*world.gather(self.skipped))
        totals: Counter[str] = Counter()
        for sums in world.gather(mine):
            totals.update(sums)
        if not (count := totals.pop("count")):
            raise UserError("No file could be read. Try data.on_error=raise to see why.")
        check_skipped(len(self.skipped), count + len(self.skipped), "val", self.max_skipped)
        self.means = {name: total / count for name, total in totals.items()}
        self.rows = self.joined()
        if self.rows and hasattr(self.task, "totals"):
            self.means |= self.task.totals(self.rows)
        if (self.means or self.rows) and "loss" not in self.means:
            raise UserError(f'The scores of {type(self.task).__name__} must include "loss".')
        self.means["count"] = count

    def joined(self) -> dict[str, np.ndarray]:
        """What all ranks have kept, with each row's "_index" in the validation set."""
        own = {name: torch.cat(each).cpu().numpy() for name, each in self.kept.items()}
        if own:
            own["_index"] = world.rank() + world.size() * np.arange(len(self.counted))
        shares = world.gather({name: values[self.counted] for name, values in own.items()})
        shares = [share for share in shares if share] or [{}]  # a rank may have had no samples
        return {name: np.concatenate([each[name] for each in shares]) for name in shares[0]}

    @property
    def merit(self) -> float:
        """best.pt is the checkpoint for which this is highest."""
        if self.monitor is None:
            return self.task.merit(self.means)
        check_monitor(self.monitor, [name for name in self.means if name != "count"])
        return self.means[self.monitor] * (-1 if self.monitor in LOWER_IS_BETTER else 1)

    def __str__(self) -> str:
        figures = (f"{name} {value:.4g}" for name, value in self.means.items() if name != "count")
        return f"{', '.join(figures)}, on {self.means['count']:,} samples"
