"""Sets a share of each class aside for validation, where the data has no split of its own.

The choice is seeded by the samples' names, not by the run's seed. So every run on the same data is
scored on the same samples, and adding a few moves only a few.
"""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from feedline.data import plan
from feedline.data.sources.index import Files, composed
from feedline.data.sources.splits import Splits
from feedline.errors import UserError
from feedline.logs import log


def hold_out(
    files: Files, share: float, spell: Callable[[str], str] = composed
) -> dict[str, Files]:
    return divide(files, choose(files.names.as_bytes(spell), files.labels, share))


def choose(names: Iterable[bytes], labels: np.ndarray, share: float) -> np.ndarray:
    """A mask. A class keeps at least one name on each side, if it has two."""
    labels = labels if labels.ndim == 1 else np.zeros(len(labels), int)
    hashes = np.fromiter(map(zlib.crc32, names), np.uint32)
    order = np.lexsort((plan.random_bits(hashes, "holdout"), labels))
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.bincount(labels).cumsum()[:-1]):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held[members[:count]] = True
    return held


def divide(source: Any, held: np.ndarray, drawn: bool = True) -> dict[str, Any]:
    """`source` needs `subset`, as `Files` has it."""
    if not held.any():
        raise UserError("The data has one sample, or group, per class: too few to hold any out.")
    if drawn:
        log.info(
            f"The data has no validation split, so {held.mean():.0%} of it is held out "
            f"({held.sum():,} of {len(source):,} samples)."
        )
    return {"train": source.subset(~held), "val": source.subset(held)}


def fill(splits: Splits, source: Any, is_val: np.ndarray, draw: Callable[[], np.ndarray]) -> Splits:
    """Put the samples of `source`, which needs `subset`, in their splits.

    `is_val` marks those that the data has for validation. If it has none, `draw` gives the mask of
    a holdout, by calling `choose`.
    """
    if not splits.training:
        splits["val"] = source
    elif "val" in splits.parts:
        splits.update(train=source.subset(~is_val), val=source.subset(is_val))
    else:
        splits.update(divide(source, draw()))
    return splits
