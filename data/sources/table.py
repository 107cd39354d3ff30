"""data=table: image files under a folder, labelled by a CSV or TSV file. See docs/data.md."""

from collections.abc import Iterator
from dataclasses import replace
from operator import add
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from feedline import keys
from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources import groups
from feedline.data.sources.cells import AMBIGUOUS, MISSING, FileFinder
from feedline.data.sources.holdout import choose, divide
from feedline.data.sources.index import Files, Listing, composed, is_clutter, subfolders
from feedline.data.sources.layout import few, split_named
from feedline.data.sources.spreadsheet import Sheet, fold, read_sheet
from feedline.data.sources.targets import YES, distinct, is_yes_or_no, read_targets, some_values
from feedline.errors import UserError
from feedline.logs import log

LABEL_NAMES = {"label", "labels", "class", "classes", "target", "targets", "category", "tags"}
SPLIT_HEADERS = {"set", "subset", "usage", "partition", "dataset", "data set", "phase", "stage"}

Column = keys.Text | int


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    table: keys.Text | None = None,
    file_column: Column | None = None,
    label_column: Column | Annotated[list[Column], Field(min_length=1)] | None = None,
    split_column: Column | None = None,
    group_column: Column | None = None,
    separator: keys.Text | None = None,
    targets: keys.Targets = "auto",
    holdout: keys.Holdout = 0.1,
) -> dict[str, Files]:
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")
    path = Path(table) if table else only_table(root)
    finder = FileFinder(root, Listing(EXTENSIONS).walk(root), elsewhere=path.absolute().parent)
    sheet = read_sheet(path, finder, file_column)
    too_long = "have more cells than the header. Put any cell that holds a delimiter in quotes"
    sheet.refuse(sheet.overflows, sheet.file_column, too_long)
    split_at = find_split_column(sheet, split_column)
    group_at = None
    if group_column is not None:
        group_at = sheet.column_named(group_column, "data.group_column")
    columns = find_label_columns(sheet, label_column, {sheet.file_column, split_at, group_at})
    named = [sheet.header[k] for k in (sheet.file_column, *columns)]
    log.info(f"In {path}, the column {named[0]} names the files, and {few(named[1:])} the targets.")

    sheet, is_val = rows_in_use(sheet, split_at, group_at, training)
    found = finder.find(sheet.columns[sheet.file_column])
    sheet.refuse(found == MISSING, sheet.file_column, f"name no image file in {root}")
    sheet.refuse(found == AMBIGUOUS, sheet.file_column, "could each mean several files")
    labels, classes = read_targets(sheet, columns, targets, classes, separator)
    rows = one_row_a_file(sheet, found, labels, is_val)
    if unlisted := len(finder.names) - len(rows):
        log.info(f"{unlisted:,} image file(s) in {root} have no row in use, and are left out.")
    if labels.ndim == 1:  # class by class, as in folders
        rows = rows[np.argsort(labels[rows], kind="stable")]
    files = Files(str(root), finder.names.take(found[rows]), labels[rows], classes)

    if not training:
        return {"val": files.subset(is_val[rows]) if is_val.any() else files}
    if group_at is None:
        groups.suggest_column(sheet)
    if is_val.any():
        return divide(files, is_val[rows], drawn=False)
    if group_at is not None:
        return divide(files, groups.choose_whole(sheet, group_at, rows, files.labels, holdout))
    if b"/" in files.names.text and has_split_folders(root):
        log.info(f"The table has no split column, so the split folders in {root} mean nothing.")
    return divide(files, choose(as_in_folders(files), files.labels, holdout))


def has_split_folders(root: Path) -> bool:
    names = set(map(split_named, subfolders(root)))
    return "train" in names and bool(names & {"val", "test"})


def as_in_folders(files: Files) -> Iterator[bytes]:
    """The names that seed the holdout, so that it is the one that class folders would give."""
    names = files.names.as_bytes(composed)
    if files.labels.ndim > 1:
        return names
    by_class = np.array([f"{name}/".encode() for name in files.classes], object)
    folders = by_class[files.labels].tolist()
    return map(add, folders, map(bytes.removeprefix, names, folders))  # CLASS/NAME, for either form


def only_table(root: Path) -> Path:
    found = (path for path in root.iterdir() if path.suffix.lower() in (".csv", ".tsv"))
    tables = sorted(path for path in found if not is_clutter(path.name))
    if len(tables) != 1:
        has = few([path.name for path in tables]) or "no .csv or .tsv file"
        raise UserError(f"Name the table with data.table=FILE. {root} has {has}.")
    return tables[0]


def find_split_column(sheet: Sheet, name: str | int | None) -> int | None:
    if name is not None:
        return sheet.column_named(name, "data.split_column")
    found = []
    for column, cells in enumerate(sheet.columns):
        header, values = fold(sheet.header[column]), some_values(cells, 9)
        words = set(map(split_named, values)) - {None} if len(values) < 9 else set()
        # A column of vehicles may hold train, so one such word is enough only under a telling name.
        if header in ("split", "is_valid") or len(words) > (header not in SPLIT_HEADERS):
            found.append(column)
    if len(found) > 1:
        raise UserError(f"Choose data.split_column from: {few([sheet.header[k] for k in found])}.")
    return found[0] if found else None


def find_label_columns(sheet: Sheet, names: Any, taken: set[int | None]) -> list[int]:
    if names is not None:
        names = names if isinstance(names, list) else [names]
        return [sheet.column_named(name, "data.label_column") for name in names]
    free = [k for k, name in enumerate(sheet.header) if name and k not in taken]
    free = [k for k in free if some_values(sheet.columns[k], 2) != [""]]  # not empty
    named = [k for k in free if fold(sheet.header[k]) in LABEL_NAMES]
    if len(free) == 1 or len(named) == 1:
        return named or free
    if free and all(is_yes_or_no(sheet.columns[k]) for k in free):
        return free
    raise UserError(
        f"Choose data.label_column, or a [list,of,them], from the columns of {sheet.path}: "
        f"{', '.join(filter(None, sheet.header))}."
    )


def rows_in_use(
    sheet: Sheet, column: int | None, group_column: int | None, training: bool
) -> tuple[Sheet, np.ndarray]:
    """Without the test rows; and a mask of the validation rows."""
    if column is None:
        return sheet, np.zeros(len(sheet.lines), bool)
    values, rows = distinct(sheet.columns[column])
    words = [split_named(value) or "" for value in values]
    if fold(sheet.header[column]) == "is_valid" and is_yes_or_no(sheet.columns[column]):
        words = [value and ("val" if fold(value) in YES else "train") for value in values]
    split = np.array(words)[rows]
    sheet.refuse(split == "", column, "have a split that is not train, val or test")
    if group_column is not None:
        groups.refuse_divided(sheet, group_column, split)
    if "val" not in words and "test" in words and not training:
        log.info("The table has no val rows, so its test rows are scored.")
        split[split == "test"] = "val"
    if tests := np.count_nonzero(split == "test"):
        log.info(f"The {tests:,} test row(s) are not used.")
    used = split != "test"
    columns = [cells.filter(used) for cells in sheet.columns]
    return replace(sheet, columns=columns, lines=sheet.lines[used]), split[used] == "val"


def one_row_a_file(
    sheet: Sheet, found: np.ndarray, labels: np.ndarray, is_val: np.ndarray
) -> np.ndarray:
    """The rows to use, in the order of the files."""
    _, firsts, same = np.unique(found, return_index=True, return_inverse=True)
    if len(firsts) < len(found):
        differs = (labels != labels[firsts][same]).reshape(len(found), -1).any(axis=1)
        torn = found[differs | (is_val != is_val[firsts][same])]
        sheet.refuse(np.isin(found, torn), sheet.file_column, "conflict about one file")
        log.info(f"{len(found) - len(firsts):,} row(s) repeat an earlier one, and count once.")
    return firsts
