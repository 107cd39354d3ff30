"""predictions.csv and per_class.csv."""

import csv
import io
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.dataset import Dataset
from feedline.files import write_atomically

Columns = dict[str, np.ndarray]  # [N] or [N, K] each


def write_predictions(folder: Path, columns: Columns, dataset: Dataset, root: str) -> None:
    root = str(Path(root).parent) if Path(root).is_file() else root
    source, table = dataset.sources["val"], dict[str, Any]()
    for name, values in columns.items():
        if name == "index":
            table["file"] = [source.name(i).removeprefix(f"{root}/") for i in values.tolist()]
        elif values.ndim == 2:
            # Labels have names, and amounts only places.
            parts = dataset.classes if len(dataset.classes) == values.shape[1] else count()
            table |= {f"{name}_{part}": column for part, column in zip(parts, values.T)}
        elif dataset.classes and name in ("predicted", "target") and values.dtype.kind == "i":
            table[name] = [dataset.classes[number] for number in values]
        else:
            table[name] = values
    write(folder / "predictions.csv", table)


def write_per_class(folder: Path, columns: Columns, classes: list[str]) -> None:
    """For the classes that have samples."""
    if classes and columns["target"].dtype.kind == "i" and columns["predicted"].ndim == 1:
        targets = columns["target"]
        counts, hits = np.bincount(targets), np.bincount(targets, targets == columns["predicted"])
        seen = counts.nonzero()[0]
        table = {
            "class": [classes[number] for number in seen],
            "count": counts[seen],
            "top1": (100 * hits[seen] / counts[seen]).round(2),
        }
        write(folder / "per_class.csv", table)


def write(path: Path, table: dict[str, Any]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([table, *(map(as_text, row) for row in zip(*table.values()))])
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def as_text(cell: Any) -> Any:
    """A spreadsheet would take a name that begins with one of these for a formula."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky else cell
