"""Several labels for each image, in memory that grows with the labels that are set."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Tags:
    """An [N, K] array of 0s and 1s, held as compressed sparse rows."""

    starts: np.ndarray  # [N + 1]: where each row begins in `numbers`
    numbers: np.ndarray  # the columns that hold a 1
    width: int
    ndim, dtype = 2, np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: Any) -> Any:
        """Return one row as an array, or several as `Tags`."""
        if isinstance(rows, int | np.integer):
            return np.asarray(self[[rows]])[0]
        starts, ends = self.starts[:-1][rows], self.starts[1:][rows]
        counts = ends - starts
        places = np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)
        return Tags(np.append(0, counts.cumsum()), self.numbers[places], self.width)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        dense = np.zeros(self.shape, dtype or self.dtype)
        dense[np.arange(len(self)).repeat(np.diff(self.starts)), self.numbers] = 1
        return dense

    def sum(self, axis: int, dtype: Any = int) -> np.ndarray:
        counts = np.diff(self.starts) if axis else np.bincount(self.numbers, minlength=self.width)
        return counts.astype(dtype)

    def any(self, axis: int) -> np.ndarray:
        return self.sum(axis) > 0

    def joined(self, into: np.ndarray) -> "Tags":
        """Merge rows: row k of the result has the labels of all rows for which `into` is k."""
        rows = into.repeat(np.diff(self.starts))
        rows, numbers = np.divmod(np.unique(rows * self.width + self.numbers), self.width)
        starts = rows.searchsorted(np.arange(into.max() + 2))
        return Tags(starts, numbers.astype(np.int32), self.width)
