"""Exact validation figures: sums on each rank's device, joined once at the end."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from feedline import world
from feedline.data.batch import Batch
from feedline.errors import UserError
from feedline.training.inventory import check_skipped


@dataclass
class Scores:
    sums: dict[str, Tensor] = field(default_factory=dict)
    count: int = 0
    skipped: set[str] = field(default_factory=set)

    def add(self, per_sample: dict[str, Tensor], batch: Batch) -> None:
        for name, values in per_sample.items():
            values = values.double()
            for row in batch.skipped:  # a stand-in is some other sample, and must not count twice
                values[row].zero_()
            self.sums[name] = values.sum() + self.sums.get(name, 0)
        self.count += len(batch.targets) - len(batch.skipped)
        self.skipped.update(batch.skipped.values())

    def means(self, max_skipped: float = 1.0) -> dict[str, float]:
        """Over all ranks, with "count". Every rank must call it, even one that had no samples."""
        mine = {name: total.item() for name, total in self.sums.items()} | {"count": self.count}
        skipped = sum(world.gather(len(self.skipped)))
        totals: Counter[str] = Counter()
        for sums in world.gather(mine):
            totals.update(sums)
        if not (count := totals.pop("count")):
            raise UserError("No file could be read. Try data.on_error=raise to see why.")
        check_skipped(skipped, count + skipped, "val", max_skipped)
        return {name: total / count for name, total in totals.items()} | {"count": count}


def in_words(means: dict[str, float]) -> str:
    figures = ", ".join(f"{name} {value:.4g}" for name, value in means.items() if name != "count")
    return f"{figures}, on {means['count']:,} samples"
