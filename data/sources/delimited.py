"""CSV text as columns of text. pyarrow parses it; this adds uneven rows and line numbers."""

import io
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.sources.cells import numbers
from feedline.errors import UserError
from feedline.extras import needs

with needs("pyarrow", "Reading a table"):
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

MOST_COLUMNS = 5000
LOOK_AT = 200  # the rows that show a table's layout


def parse(
    content: bytes, delimiter: str, path: Path, whole: bool = True
) -> tuple[list[Any], np.ndarray]:
    """The columns, and each row's line. Unless it is `whole`, it may end inside a quoted cell."""
    if delimiter == " ":
        content = re.sub(rb"(?m)^ +| +(?= |$)", b"", content)
    elif b' "' in content:  # a quote only counts at the very start of a cell
        content = content.replace(f'{delimiter} "'.encode(), f'{delimiter}"'.encode())
    try:
        table = read_any_widths(content, delimiter)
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


def read_any_widths(content: bytes, delimiter: str) -> Any:
    """pyarrow wants rows of one width. Those of other widths are read apart, and then put back."""
    texts, places = defaultdict(list), defaultdict(list)  # by width

    def set_aside(row: Any) -> str:
        texts[row.actual_columns].append(f"{row.text}\n")
        places[row.actual_columns].append(row.number - 1)
        return "skip"

    counts = [line.count(delimiter.encode()) for line in islice(io.BytesIO(content), LOOK_AT)]
    usual = read(content, delimiter, max(counts, key=counts.count) + 1, set_aside)
    if not texts:
        return usual
    others = [read("".join(rows).encode(), delimiter, width) for width, rows in texts.items()]
    table = pa.concat_tables([usual, *others], promote_options="default")
    aside = np.concatenate(list(places.values()))
    order = np.concatenate([np.setdiff1d(np.arange(len(table)), aside), aside])
    return table.take(order.argsort())


def read(
    content: bytes, delimiter: str, width: int, on_other_width: Callable[[Any], str] | None = None
) -> Any:
    if width > MOST_COLUMNS:
        raise pa.ArrowInvalid(f"it has over {MOST_COLUMNS:,} columns")
    names = list(map(str, range(width)))
    return csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=names, use_threads=False),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_other_width,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
