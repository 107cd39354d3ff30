"""data=parquet: Hugging Face's layout.

Parquet is read a row group at a time, some 100 MB, which suits no shuffled order. So each file's
images are copied once, end to end, into a plain file that is read by position.
"""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from tqdm import tqdm

from feedline import keys
from feedline.data.batch import Target
from feedline.data.sources import SplitKey, remote
from feedline.data.sources.holdout import by_name, divide
from feedline.data.sources.index import Listed, Names, read_file
from feedline.data.sources.parquet_columns import (
    batches_of,
    find_columns,
    read_labels,
    row_count,
)
from feedline.data.sources.parquet_splits import find_rows
from feedline.data.sources.splits import WHOLE, NoLabels, Splits
from feedline.files import atomic, lock_for, writing
from feedline.logs import log

THREADS = 4


@dataclass
class Converted(Listed):
    """Its names are FILE:ROW."""

    copies: list[str]
    places: np.ndarray  # [N, 3]: which copy, and the image's start and length in it

    def read(self, index: int) -> tuple[bytes, Target]:
        copy, start, length = self.places[index].tolist()
        if not length:
            raise ValueError("its row holds no bytes. Write the file with its images embedded")
        return read_file(self.copies[copy], start, length), self.target(index)

    def subset(self, chosen: np.ndarray) -> "Converted":
        return replace(super().subset(chosen), places=self.places[chosen])


@keys.checked
def splits(
    root: Path | str,
    classes: list[str] | None,
    training: bool,
    image_column: keys.Text | None = None,
    label_column: keys.Text | None = None,
    targets: keys.Targets = "auto",
    holdout: keys.Holdout = 0.1,
    cache_dir: keys.Text = "~/.cache/feedline",
    split_column: keys.Text | Literal[False] | None = None,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
) -> Splits:
    cache, choice = Path(cache_dir).expanduser(), (train_split, val_split, test_split)
    folder = remote.local(root, (".parquet",), cache)
    split_column = False if train_split == WHOLE else split_column
    sources, rows, column = find_rows(folder, training, choice, split_column)
    for split, files in rows.items():
        paths = list(files)
        image, label = find_columns(paths[0], image_column, label_column, column)
        log.info(f"The {split} split has its images in {image}, and its targets in {label}.")
        used = np.flatnonzero(np.concatenate(list(files.values())))
        labels, known, classes = read_labels(paths, used, label, classes, targets == "regression")
        if not known.any():
            raise NoLabels(f"No row to be read from {paths[0]} has a label in its column {label}.")
        if unknown := np.count_nonzero(~known):
            log.info(f"{unknown:,} {split} row(s) have no label, and are left out.")
        copies = converted(paths, image, cache)
        source = open_split(str(root), folder, paths, copies, used[known], labels[known], classes)
        source.inferred = {"image_column": image, "label_column": label}
        sources[split] = source
    if "val" not in sources:
        sources.update(divide(sources["train"], by_name(sources["train"], holdout, str)))
    return sources


def open_split(
    root: str,
    folder: Path,
    paths: list[Path],
    copies: list[Path],
    rows: np.ndarray,
    labels: np.ndarray,
    classes: list[str],
) -> Converted:
    """`rows` count through all of the files, and have these `labels`."""
    places, names, keys = [], Names(), []
    for number, (path, copy) in enumerate(zip(paths, copies)):
        index, file = np.load(copy / "index.npz"), path.relative_to(folder)
        lengths = index["lengths"]
        starts = lengths.cumsum() - lengths
        places.append(np.column_stack([np.full_like(lengths, number), starts, lengths]))
        names.extend(f"{file}:{row}" for row in range(len(lengths)))
        keys.append(index["paths"])
    # Class by class, and by the images' own file names, as in folders.
    order = np.lexsort([np.concatenate(keys)[rows], *([labels] if labels.ndim == 1 else [])])
    rows, images = rows[order], [str(copy / "images") for copy in copies]
    return Converted(
        root, names.take(rows), labels[order], classes, images, np.vstack(places)[rows]
    )


def converted(paths: list[Path], column: str, cache: Path) -> list[Path]:
    """The folder of each file's copy."""
    copies = [copy_of(path, column, cache) for path in paths]
    with lock_for(copies[0]):  # one process converts, and the others wait
        if missing := [(path, copy) for path, copy in zip(paths, copies) if not copy.exists()]:
            log.warning(f"Converting {len(missing)} file(s) into {cache}. This happens once.")
            rows = sum(row_count(path) for path, _ in missing)
            bar = tqdm(total=rows, unit=" images", disable=None)
            with bar, ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(lambda pair: convert(pair[0], pair[1], column, bar), missing))
    return copies


def copy_of(path: Path, column: str, cache: Path) -> Path:
    status = path.stat()  # a file that has changed gets a new copy
    identity = repr((str(path.resolve()), status.st_size, status.st_mtime_ns, column))
    return cache / "parquet" / hashlib.sha256(identity.encode()).hexdigest()[:32]


def convert(path: Path, copy: Path, column: str, bar: tqdm) -> None:
    lengths, names = [], []
    with writing(copy), atomic(copy) as partial:
        partial.mkdir()
        with open(partial / "images", "wb") as out:
            for cells in batches_of(path, column):
                for cell in cells:
                    cell = cell if isinstance(cell, dict) else {"bytes": cell}
                    lengths.append(out.write(cell.get("bytes") or b""))
                    names.append(os.path.basename(cell.get("path") or "").encode()[:100])
                bar.update(len(cells))
            out.flush()
            os.fsync(out.fileno())
        index = partial / "index.npz"
        np.savez(index, lengths=np.array(lengths, np.int64), paths=np.array(names, "S"))
