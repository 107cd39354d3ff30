"""The parts of Parquet files: named by their paths, and perhaps by a column."""

from itertools import chain, compress, repeat, takewhile
from pathlib import Path

import numpy as np

from feedline.data.sources.index import few
from feedline.data.sources.parquet_columns import class_names, opened, row_count
from feedline.data.sources.split_names import (
    PLAIN_TYPES,
    ColumnKey,
    decide_rows,
    files_in,
    find_column,
    in_column,
    in_file_names,
    masks,
)
from feedline.data.sources.splits import USUAL, Choice, Splits, decide, role_of, suggested
from feedline.errors import UserError


def find_rows(
    folder: Path, training: bool, choice: Choice, column: ColumnKey
) -> tuple[Splits, dict[str, dict[Path, np.ndarray]], str | None]:
    """The decision; for each source its files, with a mask of their rows; and the split column."""
    names = files_in(folder, (".parquet",))
    refuse_several(folder, names)
    parts = in_file_names(names, choice)
    files = dict(zip((folder / name for name in names), parts or repeat("train")))
    # A test file is a test split whatever it holds, and need not even be readable.
    looked_at = [path for path, part in files.items() if role_of(part) != "test"]
    header, cells = split_cells(looked_at, column)
    if all(role_of(cell) == role_of(files[path]) for path in cells for cell in set(cells[path])):
        splits, rows = decide(parts, folder, training, choice), {}  # no column says any more
        for split, chosen in masks(splits, parts, len(names)).items():
            rows[split] = {path: np.ones(row_count(path), bool) for path in compress(files, chosen)}
        return splits, rows, header

    # A column divides train/, but does not bring in mini_train/, which may repeat its rows.
    divided = {name for role in USUAL for name in suggested(role, set(files.values()))}
    by_row = {
        path: cells[path] if path in cells and (part in divided or not role_of(part)) else [part]
        for path, part in files.items()
    }
    where = f"{folder}, with its column {header} (data.split_column=false ignores that),"
    splits = decide_rows([*chain(*by_row.values())], where, training, choice)
    rows = {}
    for split, own in splits.wanted.items():
        found = {path: np.isin(each, own) for path, each in by_row.items()}
        rows[split] = {p: np.resize(mask, row_count(p)) for p, mask in found.items() if mask.any()}
    return splits, rows, header


def refuse_several(folder: Path, names: list[str]) -> None:
    """Such as en/train/0000.parquet beside fr/train/0000.parquet."""
    above = (takewhile(lambda part: not role_of(part), name.split("/")[:-1]) for name in names)
    if len(subsets := sorted(set(map("/".join, above)))) > 1:
        raise UserError(f"{folder} holds several data sets. Add one to data.root: {few(subsets)}.")


def split_cells(paths: list[Path], key: ColumnKey) -> tuple[str | None, dict[Path, list[str]]]:
    """The split column's header; and each row's part, in the files that have that column."""
    if key is False or not paths:
        return None, {}
    schema, header = opened(paths[0]).schema_arrow, key if isinstance(key, str) else None
    if header is None:
        plain = [each.name for each in schema if str(each.type).startswith(PLAIN_TYPES)]
        header = find_column({name: set(as_text(paths[0], name)) for name in plain})
    elif header not in schema.names:
        raise UserError(f"Choose data.split_column from: {', '.join(schema.names)}.")
    cells = {}
    for path in paths:
        if header and header in opened(path).schema_arrow.names:
            cells[path] = in_column(header, as_text(path, header))
    return header, cells


def as_text(path: Path, column: str) -> list[str]:
    names = dict(enumerate(class_names(path).get(column, [])))  # a ClassLabel stores numbers
    cells = opened(path).read([column])[column].to_pylist()
    return ["" if cell is None else str(names.get(cell, cell)) for cell in cells]
