"""A CSV or TSV file whose rows name image files, however a spreadsheet has saved it.

The work is to find the column that names the files. That also shows which delimiter is meant, and
which rows are a title or a header.
"""

import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources.cells import FileFinder, numbers
from feedline.data.sources.classes import read_text
from feedline.data.sources.delimited import LOOK_AT, parse
from feedline.data.sources.layout import few
from feedline.errors import UserError
from feedline.extras import needs

with needs("pyarrow", "Reading a table"):
    import pyarrow as pa
    import pyarrow.compute as pc

DELIMITERS = "\t;, "


@dataclass
class Sheet:
    """The rows below the header that are not empty."""

    path: Path
    header: list[str]  # numbers, from 1, where the file has none
    columns: list[Any]  # pyarrow arrays of text
    lines: np.ndarray  # where each row is in the file
    file_column: int
    delimiter: str
    overflows: np.ndarray  # a mask of the rows that have more cells than the header

    def column_named(self, name: Any, key: str) -> int:
        found = [k for k, each in enumerate(self.header) if each == str(name)]
        found = found or [k for k, each in enumerate(self.header) if fold(each) == fold(name)]
        if len(found) != 1:
            raise UserError(
                f"{key}={name} must name one column of {self.path}: {', '.join(self.header)}."
            )
        return found[0]

    def refuse(self, rows: np.ndarray, column: int, fault: str) -> None:
        """If the mask `rows` has any, name them by their lines."""
        if rows.any():
            cells, lines = self.columns[column].filter(rows)[:5].to_pylist(), self.lines[rows]
            listed = "; ".join(f"line {line} ({cell!r:.80})" for line, cell in zip(lines, cells))
            raise UserError(f"In {self.path}, {len(lines):,} row(s) {fault}: {listed}.")


def fold(name: Any) -> str:
    return str(name).strip().casefold()


class Candidate(NamedTuple):
    """A column that names files, if the table is split at this delimiter."""

    delimiter: str
    column: int
    known: np.ndarray  # a mask of the first rows: those that name a file
    hits: int  # different files, so that a column of class numbers scores little
    counts_rows: bool  # it is 0, 1, 2 and so on, under a blank header, as pandas writes it


def read_sheet(path: Path, files: FileFinder, file_column: str | int | None = None) -> Sheet:
    content = read_text(path).replace("\r\n", "\n").replace("\r", "\n").encode() + b"\n"
    best, *rivals = likely_columns(content, path, files, file_column)
    columns, lines = parse(content, best.delimiter, path)

    filled = count_filled(columns)
    first = first_data_row(columns[best.column], best.known, filled, file_column)
    if len(above := np.flatnonzero(filled[:first] > 1)):  # a title fills only one cell
        header = [cells[above[-1]].as_py() for cells in columns]
    else:
        header = [str(k + 1) for k in range(len(columns))]
    width = max(k for k, name in enumerate(header) if name) + 1
    overflows = count_filled(columns, start=width) > 0

    rows = (filled > 0) & (np.arange(len(lines)) >= first)
    columns = [cells.filter(rows) for cells in columns]
    sheet = Sheet(path, header, columns, lines[rows], best.column, best.delimiter, overflows[rows])
    if rivals:
        refuse_rivals(sheet, [rival.column for rival in rivals], files)
    return sheet


def count_filled(columns: list[Any], start: int = 0) -> np.ndarray:
    """For each row, how many cells are not empty, from the column `start` on."""
    none = np.zeros(len(columns[0]), np.int16)
    return sum((numbers(pc.not_equal(cells, "")) for cells in columns[start:]), none)


def first_data_row(
    names: Any, known: np.ndarray, filled: np.ndarray, header: str | int | None
) -> int:
    for row, name in enumerate(names[:LOOK_AT].to_pylist()[: len(known)]):
        if known[row] or (filled[row] > 1 and looks_like_a_name(name, header)):
            return row
    return 0


def refuse_rivals(sheet: Sheet, rivals: list[int], files: FileFinder) -> None:
    """Several columns may name files, as long as they name the same ones."""
    mine, *theirs = (files.find(sheet.columns[k][:LOOK_AT]) for k in (sheet.file_column, *rivals))
    if others := [sheet.header[k] for k, found in zip(rivals, theirs) if np.any(found != mine)]:
        raise UserError(
            f"In {sheet.path}, the columns {sheet.header[sheet.file_column]} and {few(others)} "
            "each name files. Choose one with data.file_column."
        )


def likely_columns(
    content: bytes, path: Path, files: FileFinder, file_column: str | int | None
) -> list[Candidate]:
    """The column that names the most files, and any that come close, from left to right."""
    start = b"".join(islice(io.BytesIO(content), LOOK_AT))
    found = columns_naming_files(start, path, files, file_column)
    if not found:  # the first rows may all be about other files
        spread = islice(io.BytesIO(content), LOOK_AT, None, content.count(b"\n") // 5000 + 1)
        found = columns_naming_files(start + b"".join(spread), path, files, file_column)
    if not found:
        which = f"column {file_column}" if file_column else "column, beside others,"
        raise UserError(
            f"{path} has no {which} that names image files in {files.folder}. It begins with: "
            + " / ".join(start.decode().split("\n")[:2])[:300]
        )
    best = max(found, key=lambda each: each.hits)
    close = [c for c in found if c.delimiter == best.delimiter and c.hits >= best.hits / 2]
    return [c for c in close if not c.counts_rows] or close


def columns_naming_files(
    text: bytes, path: Path, files: FileFinder, header: str | int | None
) -> list[Candidate]:
    tried = []
    for delimiter in DELIMITERS:
        with suppress(UserError):
            columns = parse(text, delimiter, path, whole=False)[0]
            tried += [
                (delimiter, number, cells.to_pylist())
                for number, cells in enumerate(columns if len(columns) > 1 else [])
                if not header or fold(header) in map(fold, cells[:20].to_pylist())
            ]
    # All the cells go in one call, since each call passes over the names of all the files.
    known = files.knows(pa.chunked_array([cells for *_, cells in tried], pa.string()))
    found = []
    for delimiter, number, cells in tried:
        mine, known = known[: len(cells)], known[len(cells) :]
        counts_rows = cells[0] in ("", "Unnamed: 0") and all(c.isdecimal() for c in cells[1:] if c)
        if hits := len(set(compress(cells, mine))):
            found.append(Candidate(delimiter, number, mine, hits, counts_rows))
    return found


def looks_like_a_name(cell: str, header: str | int | None) -> bool:
    """So that a first row whose file is missing is reported, and not taken for the header."""
    likely = cell.lower().endswith(EXTENSIONS) or re.search(r"\d\d|^\d", cell)
    return bool(likely) and fold(cell) != fold(header)
