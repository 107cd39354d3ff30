"""Sets a share of each class aside for validation, where the data has no split of its own."""

import os
import zlib
from collections.abc import Callable, Iterable

import numpy as np

from feedline.data import plan
from feedline.data.sources.index import Files, composed
from feedline.errors import UserError
from feedline.logs import log


def hold_out(
    files: Files, share: float, spell: Callable[[str], str] = composed
) -> dict[str, Files]:
    """The choice is seeded by the files' names, not by the run's seed.

    So every run on this folder is scored on the same files, and adding a few moves only a few.
    """
    held = choose((spell(files.names[index]) for index in range(len(files))), files.labels, share)
    if not held.any():
        raise UserError(f"{files.folder} has one file per class: too few to hold any out.")
    log.info(
        f"{files.folder} has no train/ and val/: {share:.0%} of each class is held out for "
        f"validation ({held.sum():,} of {len(files):,} files)."
    )
    return {"train": files.subset(~held), "val": files.subset(held)}


def choose(names: Iterable[str], labels: np.ndarray, share: float) -> np.ndarray:
    """A mask. Each label keeps at least one name on each side, if it has two."""
    hashes = np.fromiter((zlib.crc32(os.fsencode(name)) for name in names), np.uint32)
    order = np.lexsort((plan.random_bits(hashes, "holdout"), labels))
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.bincount(labels).cumsum()[:-1]):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held[members[:count]] = True
    return held
