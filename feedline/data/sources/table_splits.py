"""What a table states about splits: in a column, in its files' paths, or in its own name."""

from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.sources import split_columns
from feedline.data.sources.index import Names, few, is_clutter
from feedline.data.sources.split_paths import in_paths
from feedline.data.sources.splits import Choice, role_of
from feedline.data.sources.spreadsheet import Sheet, fold
from feedline.data.sources.targets import LABEL_NAMES, some_values
from feedline.errors import UserError
from feedline.logs import log

SUFFIXES = ".csv", ".tsv", ".jsonl"


def tables_in(root: Path) -> list[Path]:
    """The only table; or one for each split, such as train.csv or train/metadata.csv."""
    for pattern in "*", "*/metadata.*", "*/*", "*/*/metadata.*":
        found = (path for path in root.glob(pattern) if path.suffix.lower() in SUFFIXES)
        found = (path for path in found if not any(map(is_clutter, path.relative_to(root).parts)))
        if tables := sorted(path for path in found if path.stem != "sample_submission"):
            break
    if len(tables) != 1 and not 0 < len(tables) == len({part_of(t, root) for t in tables} - {""}):
        has = few([str(t.relative_to(root)) for t in tables]) or "no .csv, .tsv or .jsonl file"
        raise UserError(f"Name the table with data.table=FILE. {root} has {has}.")
    return tables


def part_of(table: Path, root: Path) -> str:
    """The name, of the table or of its folder in `root`, that suggests a split."""
    names = table.stem, table.parent.name if root in table.parent.parents else ""
    return next(filter(role_of, names), "")


def with_labels(sheets: list[Sheet], root: Path) -> list[Sheet]:
    """Of the splits' tables. A competition's test table has fewer columns, and is left out."""
    widest = max(sheets, key=lambda sheet: len(sheet.header))
    for sheet in (odd := [sheet for sheet in sheets if sheet.header != widest.header]):
        both = f"{sheet.name} has the columns {sheet.header}, and {widest.name} {widest.header}"
        if role_of(part_of(sheet.paths[0], root)) != "test":
            raise UserError(f"{both}. Make them alike, or name one table with data.table=FILE.")
        log.info(f"{both}, so the first is not used.")
    return [sheet for sheet in sheets if sheet not in odd]


def find_column(sheet: Sheet, key: split_columns.ColumnKey, labels: Any) -> int | None:
    if key is None or isinstance(key, bool):
        labels = np.ravel(labels or list(LABEL_NAMES))  # Classes may be named valid and test.
        taken = {fold(name) for name in (sheet.header[sheet.file_column], *labels)}
        values = (some_values(cells, split_columns.ENOUGH_VALUES) for cells in sheet.columns)
        free = {name: each for name, each in zip(sheet.header, values) if fold(name) not in taken}
        key = split_columns.find_column(free, key)
    return None if key is None else sheet.column_named(key, "data.split_column")


def by_column(sheet: Sheet, column: int, root: Path) -> list[str]:
    """Each row's part. A column of folds divides train.csv, and leaves test.csv beside it whole."""
    parts = split_columns.in_column(sheet.header[column], sheet.columns[column].to_pylist())
    for number, path in enumerate(sheet.paths if sheet.paths[1:] else []):
        if role_of(name := part_of(path, root)) == "test":
            parts = [name if k == number else part for part, k in zip(parts, sheet.tables)]
    return parts


def by_place(sheet: Sheet, files: Names, root: Path, labels: int, choice: Choice) -> list[str]:
    """Each row's part, by its file's path and its table's name; or [], if they state none.

    val.csv may list files in train/. But train.csv does not make those in test/ training files.
    """
    by_path = in_paths(files, choice, some_values(sheet.columns[labels], 10_000))
    own = [part_of(path, root) for path in sheet.paths]
    if by_path:
        own = [name if role_of(name) != "train" else "" for name in own]
    return [own[k] or by_path[row] for row, k in enumerate(sheet.tables)] if any(own) else by_path
