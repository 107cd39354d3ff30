"""Which images a cache takes in, when it has no room for all: those that cost most to decode.

An epoch visits the samples in a random order, so those seen so far predict the rest. An image gets
in only if that leaves room for the dearer ones still to come, and so nothing is ever evicted.
"""

import numpy as np

TIERS = 16  # each costs twice as much per byte as the one below
MARGIN = 1.5  # on the prediction. It costs no room in the end, when nothing is left to come


class Admission:
    def __init__(self) -> None:
        self.samples, self.sizes = 0, np.zeros(TIERS)  # seen so far; and their size, by tier

    def observe(self, sizes: np.ndarray, costs: np.ndarray) -> None:
        """Note images that are seen for the first time."""
        self.samples += len(sizes)
        self.sizes += np.bincount(tiers_of(costs), sizes, TIERS)

    def choose(self, sizes: np.ndarray, costs: np.ndarray, room: int, to_come: float) -> np.ndarray:
        """A mask of the images to keep. The cache has yet to see `to_come` other samples."""
        dearer = self.sizes.sum() - self.sizes.cumsum()
        reserved = MARGIN * to_come * dearer / max(self.samples, 1)
        tiers, chosen = tiers_of(costs), np.zeros(len(sizes), bool)
        for tier in np.unique(tiers)[::-1]:
            members = tiers == tier
            chosen[members] = sizes[members].cumsum() <= room - reserved[tier]
            room -= sizes[members & chosen].sum()
        return chosen


def tiers_of(costs: np.ndarray) -> np.ndarray:
    return np.log2(costs.clip(1, 2 ** (TIERS - 1))).astype(int)
