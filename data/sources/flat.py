"""A val/ with no class folders, as ImageNet's comes, labelled by a text file."""

import csv
import re
from collections import Counter
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import numpy as np

from feedline.data.sources.index import Files, Listing, Names
from feedline.data.sources.layout import few, read_lines
from feedline.errors import UserError

BOXES = re.compile(r"^(n\d{8})( \d+){4}.*")  # LOC_val_solution.csv follows the class with boxes
Row = dict[int, str]  # cells by column


def by_list(folder: Path, labels_file: Path, classes: list[str] | None, finder: Listing) -> Files:
    """Each line gives a file's name, with or without its extension, and its class."""
    names, labels = list(finder.walk(folder)), list[str]()
    finder.report(folder)
    paths = [PurePosixPath(normalize("NFC", name)) for name in names]
    in_full = {spelling for path in paths for spelling in (str(path), path.name)}
    stems = {path.stem for path in paths}
    given: dict[str, set[str]] = {}
    rows, column = file_rows(read_lines(labels_file), in_full, stems)
    of_class = class_column(rows, column, classes or [])
    for row in rows:
        if label := row.get(of_class):
            given.setdefault(row[column], set()).add(BOXES.sub(r"\1", label))

    for name, path in zip(names, paths):
        found = given.get(str(path)) or given.get(path.name) or given.get(path.stem) or set()
        if len(found) != 1:
            raise UserError(
                f"{labels_file} gives {len(found)} classes for {folder / name}. "
                f"It needs one line such as: {path.name},CLASS"
            )
        labels.extend(found)
    if not names:
        raise UserError(f"{folder} has no image files.")
    classes = classes or sorted(set(labels))
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := sorted(set(labels) - set(classes)):
        raise UserError(
            f"{labels_file} has labels that are not classes: {few(unknown)}. "
            f"Use the classes' names, such as {classes[0]}."
        )
    return Files(str(folder), Names(names), np.array([numbers[name] for name in labels]), classes)


def file_rows(lines: list[str], names: set[str], stems: set[str]) -> tuple[list[Row], int]:
    """The rows that name a file, which titles and headers do not; and the column that does."""
    tables, hits = {}, Counter[tuple[str, int]]()
    for delimiter in "\t;, ":
        rows = (csv.reader([line], delimiter=delimiter, skipinitialspace=True) for line in lines)
        tables[delimiter] = [dict(enumerate(map(str.strip, next(row)))) for row in rows]
        for row in tables[delimiter]:
            for column, cell in row.items():  # a row's number may look like a stem
                hits[delimiter, column] += 2 * (cell in names) or cell in stems
    (delimiter, column), _ = hits.most_common(1)[0]
    known = names | stems
    return [row for row in tables[delimiter] if row.get(column) in known], column


def class_column(rows: list[Row], beside: int, classes: list[str]) -> int:
    """One for the whole file, so that a blank class is missed, not taken from another column.

    It is the nearest that holds any known class, and to the right of the names if possible.
    """
    cells = {(column, cell) for row in rows for column, cell in row.items() if column != beside}
    known = set(classes)
    filled = {column for column, cell in cells if cell}
    likely = {column for column, cell in cells if BOXES.sub(r"\1", cell) in known}
    if len({tuple(row.get(column) for row in rows) for column in likely}) > 1:
        columns = " and ".join(str(column + 1) for column in sorted(likely))
        raise UserError(f"In data.val_labels, columns {columns} could each be the class. Keep one.")
    return min(likely or filled, key=lambda c: (c < beside, abs(c - beside)), default=-1)
