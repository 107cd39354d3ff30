"""The tables and the masks that mode=predict writes. The CSV files are safe in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
from PIL import Image
from torch import Tensor

from feedline.censor import censored
from feedline.data.dataset import Dataset
from feedline.data.masks import IGNORE
from feedline.data.plan import uniform
from feedline.files import atomic, write_atomically, writing

Columns = dict[str, np.ndarray]  # [N] or [N, K] each
COLOURS = (64 + 191 * uniform(np.arange(256), 3, "colours")).astype(np.uint8)
COLOURS[0], COLOURS[IGNORE] = 0, 255


class Tables(ExitStack):
    """Writes predictions.csv and embeddings.npy, which appear if the block ends well."""

    def __init__(self, folder: Path, dataset: Dataset, root: str) -> None:
        super().__init__()
        self.folder, self.dataset, self.rows = folder, dataset, 0
        self.root = str(Path(root).parent) if Path(root).is_file() else root
        self.files: dict[str, IO[Any]] = {}
        self.counts = np.zeros((2, len(dataset.classes)), int)  # by class: samples, and hits
        self.masks: set[PurePath] = set()
        self.push(self.finish)

    def file(self, name: str, mode: str, **options: Any) -> IO[Any]:
        """Return the open, unfinished file of that name."""
        if name not in self.files:
            partial = self.enter_context(atomic(self.folder / name))
            self.files[name] = file = open(partial, mode, **options)  # noqa: SIM115
            self.callback(close_quietly, file)
        return self.files[name]

    def add(self, columns: Columns) -> None:
        masks = columns.pop("mask", None)
        table, first = self.spelt_out(columns), not self.files
        if masks is not None:
            table["mask"] = [*map(self.write_mask, columns["index"], table["file"], masks)]
        with writing(self.folder):
            text = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
            file = self.file("predictions.csv", "w", **text)
            write_rows(file, [table] * first + list(zip(*table.values())))
            file.flush()
            self.rows += len(columns["index"])
            if "embedding" in columns:
                append_to_npy(self.file("embeddings.npy", "wb"), columns["embedding"], self.rows)
        targets, predicted = (columns.get(name, np.zeros(0)) for name in ("target", "predicted"))
        if targets.dtype.kind == predicted.dtype.kind == "i" and predicted.ndim == 1:
            np.add.at(self.counts[0], targets, 1)
            np.add.at(self.counts[1], targets, targets == predicted)

    def write_mask(self, index: int, name: str, content: bytes) -> str:
        """Write the mask for the image called `name`, and return the file's name."""
        path = PurePath("masks", name).with_suffix(".png")
        if path.is_absolute() or ".." in path.parts or path in self.masks:
            path = PurePath("masks", f"{PurePath(name).stem}.{index}.png")
        self.masks.add(path)
        with writing(self.folder):
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / path, content)
        return str(path)

    def spelt_out(self, columns: Columns) -> dict[str, Any]:
        """Return the columns with names in place of numbers, and one for each number of a row."""
        source, classes, table = self.dataset.sources["val"], self.dataset.classes, dict[str, Any]()
        for name, values in columns.items():
            if name == "index":
                paths = map(source.name, values.tolist())
                table["file"] = [censored(path.removeprefix(f"{self.root}/")) for path in paths]
            elif values.ndim == 2 and name != "embedding":
                parts = classes if len(set(classes)) == values.shape[1] else count()
                table |= {f"{name}_{part}": column for part, column in zip(parts, values.T)}
            elif classes and name.startswith(("predicted", "target")) and values.dtype.kind == "i":
                table[name] = [classes[number] for number in values]
            elif name != "embedding":
                table[name] = values
        return table

    def finish(self, failure: object, *_: object) -> None:
        """Write per_class.csv, and remove embeddings that an earlier job left."""
        if failure:
            return
        if "embeddings.npy" not in self.files:  # an earlier one would not match these rows
            (self.folder / "embeddings.npy").unlink(missing_ok=True)
        named = zip(self.dataset.classes, *self.counts.tolist())
        rows = [(name, seen, round(100 * hits / seen, 2)) for name, seen, hits in named if seen]
        if rows:
            write_csv(self.folder / "per_class.csv", [("class", "count", "top1"), *rows])


def close_quietly(file: IO[Any]) -> None:
    """Close a file. Each write was flushed, so a full disk has already been reported."""
    with suppress(OSError):
        file.close()


def append_to_npy(file: IO[bytes], rows: np.ndarray, total: int) -> None:
    """Append rows to a .npy file. NumPy pads its header, so the count can grow in place."""
    header: Any = {"descr": "<f4", "fortran_order": False, "shape": (total, rows.shape[1])}
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header)
    file.seek(0, io.SEEK_END)
    file.write(rows.tobytes())
    file.flush()


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    write_rows(text := io.StringIO(), rows)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def write_rows(file: IO[str], rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(file).writerows(map(as_text, row) for row in rows)


def as_text(cell: Any) -> Any:
    """Quote a cell that a spreadsheet would take for a formula."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky else cell


def as_png(mask: Tensor) -> bytes:
    """Encode uint8 [H, W] classes as a PNG file with a palette."""
    picture = Image.fromarray(mask.cpu().numpy())
    picture.putpalette(COLOURS.tobytes())
    picture.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
