"""Parses a table whose rows name image files, and finds the column that names them.

CleverCSV finds the delimiter, and Python's csv or json module parses. Every cell stays text.
"""

import csv
import io
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources.cells import FileFinder, pa, pc, to_numpy
from feedline.data.sources.classes import read_text
from feedline.data.sources.index import few
from feedline.errors import UserError, needs

with needs("pyarrow clevercsv", "Reading a table"):
    import clevercsv

# They have names because a bare comma means a sweep on Hydra's command line.
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " "}
LOOK_AT = 200  # the rows that show a table's layout
MOST_COLUMNS = 5000
Row = tuple[int, list[str]]  # its first line's number, and its cells

csv.field_size_limit(2**31 - 1)  # A cell may hold a whole run-length mask.


@dataclass(eq=False)
class Sheet:
    """A table's text, as columns: the rows below its header that are not empty."""

    paths: list[Path]  # several, if each split has its own table
    header: list[str]  # numbers, from 1, where the file has none
    columns: list[Any]  # pyarrow arrays of text
    tables: np.ndarray  # which of `paths` each row is in
    lines: np.ndarray  # and on which line
    delimiter: str
    file_column: int = 0

    @property
    def name(self) -> str:
        return " and ".join(map(str, self.paths))

    def files(self, finder: FileFinder, prefix: str | None = None) -> np.ndarray:
        """Return the index of each row's file among the finder's, or MISSING or AMBIGUOUS."""
        return finder.find(self.columns[self.file_column], self.paths[0].parent, prefix)

    def subset(self, rows: np.ndarray) -> "Sheet":
        columns = [cells.filter(rows) for cells in self.columns]
        return replace(self, columns=columns, tables=self.tables[rows], lines=self.lines[rows])

    def column_named(self, name: Any, key: str) -> int:
        """Return the index of the one column of that name, which the setting `key` gave."""
        found = [k for k, each in enumerate(self.header) if each == str(name)]
        found = found or [k for k, each in enumerate(self.header) if fold(each) == fold(name)]
        if len(found) != 1:
            raise UserError(
                f"{key}={name} must name one column of {self.name}: {', '.join(self.header)}."
            )
        return found[0]

    def refuse(self, rows: np.ndarray, column: int, fault: str, advice: str = "") -> None:
        """Raise a UserError that lists the rows in the mask `rows` by line, if there are any."""
        if rows.any():
            rows = rows & (self.tables == (table := self.tables[rows][0]))
            cells, lines = self.columns[column].filter(rows)[:5].to_pylist(), self.lines[rows]
            listed = "; ".join(f"line {line} ({cell!r:.80})" for line, cell in zip(lines, cells))
            message = f"In {self.paths[table]}, {len(lines):,} row(s) {fault}: {listed}."
            raise UserError(f"{message}\n{advice}".strip())

    def refuse_long_rows(self) -> None:
        too_long = self.filled(max(k for k, name in enumerate(self.header) if name) + 1) > 0
        advice = "Put any cell that holds the delimiter in quotes."
        self.refuse(too_long, self.file_column, "have more cells than the header", advice)

    def filled(self, start: int = 0) -> np.ndarray:
        """Return how many cells of each row are not empty, from the column `start` on."""
        none = np.zeros(len(self.lines), np.int16)
        return sum((to_numpy(pc.not_equal(cells, "")) for cells in self.columns[start:]), none)


def stack(sheets: list[Sheet]) -> Sheet:
    """Return tables that have the same header as one."""
    return replace(
        sheets[0],
        paths=[sheet.paths[0] for sheet in sheets],
        columns=pa.concat_tables(pa.table(s.columns, s.header) for s in sheets).columns,
        tables=np.concatenate([sheet.tables + k for k, sheet in enumerate(sheets)]),
        lines=np.concatenate([sheet.lines for sheet in sheets]),
    )


def fold(name: Any) -> str:
    """Return a name without letter case, wide letters, and odd or invisible spaces."""
    visible = re.sub("[\0\u200b\u200e\u200f\ufeff]", "", normalize("NFKC", str(name)))
    return " ".join(visible.casefold().split())


def read_sheet(
    path: Path,
    files: FileFinder,
    encoding: str | None = None,
    delimiter: str | None = None,
    file_column: str | int | None = None,
) -> Sheet:
    """Read a table, find its column of files and its header, and drop all but the rows of data."""
    sheet = parse(path, encoding, delimiter)
    sheet.file_column, *rivals = columns_naming_files(sheet, files, file_column)
    refuse_stray_quotes(sheet, files)

    names, filled = sheet.columns[sheet.file_column][:LOOK_AT].to_pylist(), sheet.filled()
    known = files.known(names)
    is_data = (
        name in known or (count > 1 and looks_like_a_name(name, file_column))
        for name, count in zip(names, filled)
    )
    first = next((row for row, yes in enumerate(is_data) if yes), 0)
    if len(above := np.flatnonzero(filled[:first] > 1)):  # a title fills only one cell
        sheet.header = [cells[above[-1]].as_py() for cells in sheet.columns]
    sheet = sheet.subset((filled > 0) & (np.arange(len(filled)) >= first))
    refuse_rivals(sheet, rivals, files)
    return sheet


def parse(path: Path, encoding: str | None, delimiter: str | None) -> Sheet:
    """Return all the rows, with any title and header among them. A short row gets empty cells."""
    text = read_text(path, encoding)
    file = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")  # It takes any line endings.
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        mark, rows = ",", json_rows(file, path)
    else:
        mark = DELIMITERS[delimiter] if delimiter else sniff(text)
        rows = csv_rows(file, mark)
    parts, lines = [], array("q")
    while some := dict(islice(rows, 2000)):  # so that few cells are Python strings at once
        if max(map(len, some.values())) > MOST_COLUMNS:
            raise UserError(f"{path} has over {MOST_COLUMNS:,} columns.")
        lines.extend(some)
        parts.append(pa.table({str(k): c for k, c in enumerate(zip_longest(*some.values()), 1)}))
    table = pa.concat_tables(parts, promote_options="default")
    columns = [pc.utf8_trim_whitespace(cells.fill_null("")) for cells in table.columns]
    return Sheet(
        [path], table.column_names, columns, np.zeros(len(lines), np.int8), np.array(lines), mark
    )


def sniff(text: str) -> str:
    """Guess a table's delimiter from its start, which cannot show how later cells are quoted.

    Names and tags hold spaces too often for the space to be among the candidates.
    """
    dialect = clevercsv.Sniffer().sniff(text[:20_000], ",;\t")
    return (dialect and dialect.delimiter) or " "


def csv_rows(file: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        yield line, cells or [""]
        line = reader.line_num + 1


def json_rows(file: Iterable[str], path: Path) -> Iterator[Row]:
    """Yield JSON Lines as a CSV file would hold them, with the keys as a header on line 0."""
    decode, records = json.JSONDecoder(parse_float=str, parse_int=str).decode, {}
    for line, text in enumerate(file, 1):
        try:
            records[line] = dict(decode(text).items()) if text.strip() else {}
        except (ValueError, AttributeError):
            raise UserError(f"In {path}, line {line} is no JSON object: {text!r:.80}") from None
    keys = list(dict.fromkeys(chain.from_iterable(records.values()))) or [""]
    yield 0, list(map(as_text, keys))
    for line, record in records.items():
        yield line, [as_text(record.get(key)) for key in keys]


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return normalize("NFC", value.encode(errors="replace").decode())


def columns_naming_files(sheet: Sheet, files: FileFinder, header: str | int | None) -> list[int]:
    """Return the column that names the most files, and any that come close, from left to right."""
    count = len(sheet.lines)  # The first rows may all be about other files, so more are tried.
    rows = np.union1d(range(min(count, LOOK_AT)), range(0, count, count // 1000 + 1))
    samples = {k: cells.take(rows).to_pylist() for k, cells in enumerate(sheet.columns)}
    if header is not None:
        samples = {k: s for k, s in samples.items() if fold(header) in map(fold, s[:LOOK_AT])} or {
            k: s for k, s in samples.items() if sheet.header[k] == str(header)
        }
    known = files.known(chain.from_iterable(samples.values()))
    known = known or set(filter(is_image_name, chain.from_iterable(samples.values())))
    hits = {k: len(known.intersection(cells)) for k, cells in samples.items()}  # different files
    close = [k for k in hits if hits[k] and hits[k] >= max(hits.values()) / 2]
    if not close:
        which = f"column {header}" if header else "column"
        start = [[cells[row].as_py() for cells in sheet.columns] for row in range(min(count, 2))]
        raise UserError(
            f"{sheet.name} has no {which} that names image files. {files.contents()}\n"
            f"The table begins with {' and '.join(f'{row!s:.150}' for row in start)}. If those "
            f"are not its cells, data=table takes a data.delimiter: {', '.join(DELIMITERS)}."
        )
    return [k for k in close if not is_pandas_row_index(samples[k])] or close


def is_pandas_row_index(cells: list[str]) -> bool:
    return cells[0] in ("", "Unnamed: 0") and all(cell.isdecimal() for cell in cells[1:] if cell)


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(EXTENSIONS)


def looks_like_a_name(cell: str, header: str | int | None) -> bool:
    """Return whether a cell seems to name a file, so a missing file is not taken for a header."""
    return bool(is_image_name(cell) or re.search(r"\d\d|^\d", cell)) and fold(cell) != fold(header)


def refuse_stray_quotes(sheet: Sheet, files: FileFinder) -> None:
    """Refuse a quoted cell that spans lines which name files, since those were meant as rows."""
    for column, cells in enumerate(sheet.columns):
        spans, place = to_numpy(pc.match_substring(cells, "\n")), sheet.file_column
        inside = [
            {parts[place].strip(' "') for parts in lines if len(parts) > max(place, 1)}
            for cell in cells.filter(spans).to_pylist()
            for lines in [(line.split(sheet.delimiter) for line in cell.split("\n"))]
        ]
        if known := files.known(chain.from_iterable(inside)):
            spans[spans] = [not known.isdisjoint(names) for names in inside]
            fault = "open a quotation mark that takes in the rows below"
            sheet.refuse(spans, column, fault, "Close the quotation, or remove the mark.")


def refuse_rivals(sheet: Sheet, rivals: list[int], files: FileFinder) -> None:
    """Refuse if the other columns that name files, `rivals`, name different ones."""
    if not rivals:
        return
    columns = (sheet.columns[k][:LOOK_AT] for k in (sheet.file_column, *rivals))
    mine, *theirs = (files.find(cells, sheet.paths[0].parent) for cells in columns)
    if others := [sheet.header[k] for k, found in zip(rivals, theirs) if np.any(found != mine)]:
        raise UserError(
            f"In {sheet.name}, the columns {sheet.header[sheet.file_column]} and {few(others)} "
            "each name files. Choose one with data.file_column."
        )
