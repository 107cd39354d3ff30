"""The parts of Parquet files: named by their paths, and perhaps by a column."""

from functools import partial
from itertools import chain, repeat, takewhile
from pathlib import Path

import numpy as np

from feedline.data.sources.index import few
from feedline.data.sources.parquet_columns import class_names, opened, row_count
from feedline.data.sources.split_columns import (
    ENOUGH_VALUES,
    NAMED_BY,
    ColumnKey,
    as_text,
    find_in_arrow,
    in_column,
    refuse_conflict,
)
from feedline.data.sources.split_paths import files_in, in_file_names
from feedline.data.sources.splits import (
    USUAL,
    Choice,
    Splits,
    decide,
    decide_rows,
    role_of,
    suggested,
)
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
    header = None
    if looked_at:
        types = {each.name: each.type for each in opened(looked_at[0]).schema_arrow}
        header = find_in_arrow(types, partial(some_values, looked_at), column)

    # A column divides train/, but does not bring in mini_train/, which may repeat its rows.
    by_row, is_divided = {path: [part] for path, part in files.items()}, False
    usual = {name for role in USUAL for name in suggested(role, set(files.values()))}
    for path in looked_at:
        part = files[path]
        is_used = part in usual or not role_of(part)
        if header and is_used and header in opened(path).schema_arrow.names:
            cells = in_column(header, cells_of(path, header))
            if column is None:
                refuse_conflict(header, cells, repeat(part))
            if [role_of(cell) for cell in set(cells)] != [role_of(part)]:
                by_row[path], is_divided = cells, True
    if is_divided:
        where = str(folder) + NAMED_BY.format(header)
        splits = decide_rows([*chain(*by_row.values())], where, training, choice)
    else:
        splits = decide(parts, folder, training, choice)
    rows: dict[str, dict[Path, np.ndarray]] = {split: {} for split in splits.wanted}
    for path, own in by_row.items():
        split_of_row = splits.of_rows(own, len(own))
        for split in rows.keys() & set(split_of_row):
            rows[split][path] = np.resize(split_of_row == split, row_count(path))
    return splits, rows, header


def refuse_several(folder: Path, names: list[str]) -> None:
    """Such as en/train/0000.parquet beside fr/train/0000.parquet."""
    above = (takewhile(lambda part: not role_of(part), name.split("/")[:-1]) for name in names)
    if len(subsets := sorted(set(map("/".join, above)))) > 1:
        raise UserError(f"{folder} holds several data sets. Add one to data.root: {few(subsets)}.")


def some_values(paths: list[Path], column: str) -> set[str]:
    """From all of the files if need be, since each may hold just one part."""
    values: set[str] = set()
    for path in paths:
        if len(values) < ENOUGH_VALUES and column in opened(path).schema_arrow.names:
            values.update(cells_of(path, column))
    return values


def cells_of(path: Path, column: str) -> list[str]:
    return as_text(opened(path).read([column])[column], class_names(path).get(column, []))
