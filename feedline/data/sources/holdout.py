"""Sets a share of each class aside for validation, where the data has no split for that.

The choice is seeded by the samples' names, not by the run's seed. So every run on the same data is
scored on the same samples, and adding a few moves only a few.
"""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from feedline.data import plan
from feedline.data.sources.index import composed
from feedline.data.sources.splits import Splits
from feedline.errors import UserError
from feedline.logs import log


def choose(names: Iterable[bytes], labels: np.ndarray, share: float) -> np.ndarray:
    """A mask. A class keeps at least one name on each side, if it has two."""
    labels = labels if labels.ndim == 1 else np.zeros(len(labels), int)
    hashes = np.fromiter(map(zlib.crc32, names), np.uint32)
    order = np.lexsort((plan.random_bits(hashes, "holdout"), labels))
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.unique(labels, return_counts=True)[1].cumsum()[:-1]):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held[members[:count]] = True
    return held


def by_name(source: Any, share: float, spell: Callable[[str], str] = composed) -> np.ndarray:
    """`choose`, for a source that has `names` and `labels`."""
    labels = np.zeros(len(source), int) if source.labels is None else source.labels
    return choose(source.names.as_bytes(spell), labels, share)


def divide(source: Any, held: np.ndarray) -> dict[str, Any]:
    """`source` needs `subset`, as `Files` has it."""
    if not held.any():
        raise UserError("The data has one sample, or group, per class: too few to hold any out.")
    log.info(
        f"The data has no validation split, so {held.mean():.0%} of it is held out "
        f"({held.sum():,} of {len(source):,} samples)."
    )
    return {"train": source.subset(~held), "val": source.subset(held)}


def fill(splits: Splits, source: Any, is_val: np.ndarray, draw: Callable[[], np.ndarray]) -> Splits:
    """Put the samples of `source`, which needs `subset`, in their splits.

    `is_val` marks those that the data has for validation. If it has none, `draw` marks a holdout.
    """
    if not splits.training:
        splits["val"] = source
    elif "val" in splits.parts:
        splits.update(train=source.subset(~is_val), val=source.subset(is_val))
    else:
        splits.update(divide(source, draw()))
    return splits
