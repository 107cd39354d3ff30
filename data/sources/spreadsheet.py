"""A CSV or TSV file whose rows name image files, however a spreadsheet has saved it.

pyarrow parses it, with every cell as text. What is left to do here is to find the column that names
the files. That also shows which delimiter is meant, and which rows are a title or a header.
"""

import io
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources.cells import FileFinder, numbers
from feedline.data.sources.layout import few, read_text
from feedline.errors import UserError

DELIMITERS = "\t;, "
MOST_COLUMNS, LOOK_AT = 5000, 200  # and the rows that show the layout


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


def read_sheet(path: Path, files: FileFinder, file_column: str | None = None) -> Sheet:
    content = read_text(path).replace("\r\n", "\n").replace("\r", "\n").encode() + b"\n"
    delimiter, candidates = find_layout(content, path, files, file_column)
    (column, found), *rivals = candidates
    columns, lines = parse(content, delimiter, path)

    filled = np.sum([numbers(pc.not_equal(cells, "")) for cells in columns], axis=0)
    names = columns[column][:LOOK_AT].to_pylist()
    is_data = (
        known or (cells > 1 and looks_like_a_name(name, file_column))
        for known, cells, name in zip(found, filled, names)
    )
    first = next(compress(count(), is_data), 0)
    above = np.flatnonzero(filled[:first] > 1)  # a title fills only one cell
    header = [
        cells[above[-1]].as_py() if len(above) else str(k) for k, cells in enumerate(columns, 1)
    ]
    rows = (filled > 0) & (np.arange(len(lines)) >= first)
    width = max(k for k, name in enumerate(header) if name) + 1
    overflows = (
        np.sum([0 * filled, *(numbers(pc.not_equal(c, "")) for c in columns[width:])], axis=0) > 0
    )
    columns = [cells.filter(rows) for cells in columns]
    sheet = Sheet(path, header, columns, lines[rows], column, delimiter, overflows[rows])
    mine, *theirs = (
        (files.find(sheet.columns[k][:LOOK_AT]) for k, _ in candidates) if rivals else [None]
    )
    if others := [header[k] for (k, _), each in zip(rivals, theirs) if np.any(each != mine)]:
        raise UserError(
            f"In {path}, the columns {header[column]} and {few(others)} each name files. "
            "Choose one with data.file_column."
        )
    return sheet


def find_layout(
    content: bytes, path: Path, files: FileFinder, file_column: str | None
) -> tuple[str, list[tuple[int, np.ndarray]]]:
    """The delimiter; and the columns that name files, each with a mask of the rows that do."""
    start = b"".join(islice(io.BytesIO(content), LOOK_AT))
    trials = columns_naming_files(start, path, files, file_column)
    if not trials:  # the first rows may all be about other files
        spread = islice(io.BytesIO(content), LOOK_AT, None, content.count(b"\n") // 5000 + 1)
        trials = columns_naming_files(start + b"".join(spread), path, files, file_column)
    if not trials:
        which = f"column {file_column}" if file_column else "column, beside others,"
        raise UserError(
            f"{path} has no {which} that names image files in {files.folder}. It begins with: "
            + " / ".join(start.decode().split("\n")[:2])[:300]
        )
    best = max(trials, key=lambda trial: trial.hits)
    close = [
        each for each in trials if each.delimiter == best.delimiter and each.hits >= best.hits / 2
    ]
    close = [each for each in close if not each.counts_rows] or close
    return best.delimiter, [(each.column, each.known) for each in close]


class Trial(NamedTuple):
    delimiter: str
    column: int
    known: np.ndarray
    hits: int  # different files, so that a column of class numbers scores little
    counts_rows: bool  # it is 0, 1, 2 and so on, under a blank header, as pandas writes it


def columns_naming_files(
    text: bytes, path: Path, files: FileFinder, header: str | None
) -> list[Trial]:
    candidates = []
    for delimiter in DELIMITERS:
        with suppress(UserError):
            columns = parse(text, delimiter, path, whole=False)[0]
            candidates += [
                (delimiter, number, cells.to_pylist())
                for number, cells in enumerate(columns if len(columns) > 1 else [])
                if not header or fold(header) in map(fold, cells[:20].to_pylist())
            ]
    known, trials = files.knows(pa.chunked_array([c for *_, c in candidates], pa.string())), []
    for delimiter, number, cells in candidates:
        mine, known = known[: len(cells)], known[len(cells) :]
        counts_rows = cells[0] in ("", "Unnamed: 0") and all(
            cell.isdecimal() for cell in cells[1:] if cell
        )
        if hits := len(set(compress(cells, mine))):
            trials.append(Trial(delimiter, number, mine, hits, counts_rows))
    return trials


def looks_like_a_name(cell: str, header: str | None) -> bool:
    """So that a first row whose file is missing is reported, and not taken for the header."""
    likely = cell.lower().endswith(EXTENSIONS) or re.search(r"\d\d|^\d", cell)
    return bool(likely) and fold(cell) != fold(header)


def parse(
    content: bytes, delimiter: str, path: Path, whole: bool = True
) -> tuple[list[Any], np.ndarray]:
    """The columns, and each row's line. Rows may differ in length; the short ones are filled up."""
    if delimiter == " ":
        content = re.sub(rb"(?m)^ +| +(?= |$)", b"", content)
    elif b' "' in content:  # a quote only counts at the very start of a cell
        content = content.replace(f'{delimiter} "'.encode(), f'{delimiter}"'.encode())
    uneven: dict[int, list[tuple[int, str]]] = defaultdict(list)  # by length: a number and a text

    def set_aside(row: Any) -> str:
        uneven[row.actual_columns].append((row.number - 1, row.text))
        return "skip"

    def read(text: bytes, width: int) -> Any:
        if width > MOST_COLUMNS:
            raise pa.ArrowInvalid(f"it has over {MOST_COLUMNS:,} columns")
        names = list(map(str, range(width)))
        return csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(column_names=names, use_threads=False),
            csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    counts = [line.count(delimiter.encode()) for line in islice(io.BytesIO(content), LOOK_AT)]
    try:
        table, groups = read(content, max(counts, key=counts.count) + 1), list(uneven.items())
        if groups:
            pieces = [
                read("".join(f"{t}\n" for _, t in rows).encode(), width) for width, rows in groups
            ]
            places = np.array([number for _, rows in groups for number, _ in rows])
            places = np.concatenate(
                [np.setdiff1d(np.arange(len(table) + len(places)), places), places]
            )
            table = pa.concat_tables([table, *pieces], promote_options="default").take(
                places.argsort()
            )
    except (pa.ArrowInvalid, IndexError) as error:
        raise UserError(f"{path} cannot be read as a table: {str(error)[:200]}") from error
    columns = [cells.fill_null("") for cells in table.columns]
    lines = np.arange(1, len(table) + 1)
    if content.count(b"\n") > len(table):  # a quoted cell may span lines
        breaks = np.sum([numbers(pc.count_substring(cells, "\n")) for cells in columns], axis=0)
        lines += np.cumsum(breaks) - breaks
        if whole and any(cells[-1].as_py().endswith("\n") for cells in columns):
            raise UserError(f"In {path}, a quotation mark on line {lines[-1]} is never closed.")
    return [pc.utf8_trim_whitespace(cells) for cells in columns], lines
