"""Writing CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from feedline.files import write_atomically


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    write_rows(text := io.StringIO(), rows)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def write_rows(file: IO[str], rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(file).writerows(map(as_text, row) for row in rows)


def as_text(cell: Any) -> Any:
    """A spreadsheet would take a name that begins with one of these for a formula."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky else cell
