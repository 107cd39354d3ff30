"""data=table: image files under a folder, labelled by a table. See docs/data.md."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import compress
from operator import add
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from feedline import keys
from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources import SplitKey, groups, split_columns, table_splits
from feedline.data.sources.cells import AMBIGUOUS, MISSING, FileFinder
from feedline.data.sources.folder_faults import require_folder
from feedline.data.sources.holdout import choose, fill
from feedline.data.sources.index import Files, Listing, composed, few
from feedline.data.sources.splits import NoLabels, Splits, decide_rows
from feedline.data.sources.spreadsheet import Sheet, fold, read_sheet, stack
from feedline.data.sources.table_fields import with_fields
from feedline.data.sources.tags import Tags
from feedline.data.sources.targets import LABEL_NAMES, Meaning, any_value, holds_flags, read_targets
from feedline.errors import UserError
from feedline.logs import log

Column = keys.Text | int


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    table: keys.Text | None = None,
    file_column: Column | None = None,
    label_column: Column | Annotated[list[Column], Field(min_length=1)] | None = None,
    split_column: Column | bool | None = None,
    group_column: Column | None = None,
    separator: keys.Text | None = None,
    targets: keys.Targets = "auto",
    holdout: keys.Holdout = 0.1,
    blank_as: Literal[0, 1] | None = None,
    minus_one_as: Literal[0, 1] | None = None,
    encoding: keys.Text | None = None,
    delimiter: Literal["comma", "semicolon", "tab", "space"] | None = None,
    path_prefix: keys.Text | None = None,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
    fields: list[keys.Text] | None = None,
) -> Splits:
    require_folder(root)
    paths = [Path(table)] if table else table_splits.tables_in(root)
    finder = FileFinder(root, Listing(EXTENSIONS), outside=True)
    sheets = [read_sheet(path, finder, encoding, delimiter, file_column) for path in paths]
    sheets = table_splits.with_labels(sheets, root)
    sheet = stack(sheets)
    sheet.refuse_long_rows()
    file = np.concatenate([each.files(finder, path_prefix) for each in sheets])  # one for each row

    split_at = table_splits.find_column(sheet, split_column, label_column)
    group_at = None
    if group_column is not None:
        group_at = sheet.column_named(group_column, "data.group_column")
    further = {sheet.column_named(name, "data.fields") for name in fields or ()}
    names = label_names(sheet, label_column, {sheet.file_column, split_at, group_at, *further})
    columns = [sheet.column_named(name, "data.label_column") for name in names]
    files_in = sheet.header[sheet.file_column]
    log.info(f"In {sheet.name}, the column {files_in} names files, and {few(names)} the targets.")

    # The splits come before the targets, so that training never reads a test row's label.
    choice, parts, where = (train_split, val_split, test_split), [], sheet.name
    if split_at is None:
        refuse_unknown_files(sheet, file, finder)
    if split_column is None or split_column is False:
        placed, found = sheet.subset(file >= 0), finder.names.take(file[file >= 0])
        parts = table_splits.by_place(placed, found, root, columns[0], choice)
    if split_at is not None:
        header, by_place = sheet.header[split_at], parts
        parts = table_splits.by_column(sheet, split_at, root)
        split_columns.refuse_conflict(header, compress(parts, file >= 0), by_place)
        where += split_columns.NAMED_BY.format(header)
    sources = decide_rows(parts, where, training, choice)
    role = sources.of_rows(parts, len(file))
    if sources.parts:
        rows_of = {split: np.isin(parts, own) for split, own in sources.parts.items()}
        groups.refuse_divided(sheet, rows_of, file, group_at)
        sheet, file, role = sheet.subset(role != ""), file[role != ""], role[role != ""]
    refuse_unknown_files(sheet, file, finder)
    if not any(any_value(sheet.columns[column]) for column in columns):
        raise NoLabels(f"In {sheet.name}, the rows in use have nothing in {few(names)}.")

    meaning = Meaning(targets, separator, blank_as, minus_one_as)
    given = asdict(meaning)
    labels, classes = read_targets(sheet, columns, meaning, classes, file)
    inferred = {key: value for key, value in asdict(meaning).items() if value != given[key]}
    if label_column is None:
        inferred["label_column"] = names if names[1:] else names[0]
    rows, labels = one_row_a_file(sheet, file, labels)
    if training and (unlisted := len(finder.names) - len(rows)):  # scoring uses only one split
        log.info(f"{unlisted:,} image file(s) in {root} have no row in use, and are left out.")
    files = Files(str(root), finder.names.take(file[rows]), labels, classes, inferred=inferred)
    if fields:
        files = with_fields(files, sheet, fields, file, rows)

    def draw() -> np.ndarray:
        if group_at is None:
            return choose(as_in_folders(files), labels, holdout)
        return groups.choose_whole(sheet, group_at, rows, labels, holdout)

    if training and group_at is None:
        groups.suggest_column(sheet)
    return fill(sources, files, (role == "val")[rows], draw)


def label_names(sheet: Sheet, given: Any, taken: set[int | None]) -> list[str]:
    if given is not None:
        return list(map(str, given if isinstance(given, list) else [given]))
    free = [k for k, name in enumerate(sheet.header) if name and k not in taken]
    free = [k for k in free if any_value(sheet.columns[k])]
    if not free:
        raise NoLabels(f"{sheet.name} has no column with labels in it, beside the files' names.")
    named = [k for k in free if fold(sheet.header[k]) in LABEL_NAMES]
    if len(named) == 1:
        return [sheet.header[named[0]]]
    if len(free) == 1 or all(holds_flags(sheet.columns[k]) for k in free):
        return [sheet.header[k] for k in free]
    raise UserError(
        f"Choose data.label_column, or a [list,of,them], from the columns of {sheet.name}: "
        f"{', '.join(filter(None, sheet.header))}."
    )


def refuse_unknown_files(sheet: Sheet, file: np.ndarray, finder: FileFinder) -> None:
    for code, fault in (MISSING, "name no image file"), (AMBIGUOUS, "could mean several files"):
        for row in np.flatnonzero(file == code)[:1]:
            cell = sheet.columns[sheet.file_column][row].as_py().replace("\\", "/")
            advice = finder.contents(cell)
            if code == AMBIGUOUS:
                advice += " Write out the paths, or give their own folder as data.root."
            elif same := [name for name in finder.namesakes(cell) if f"/{name}" in cell]:
                prefix = cell.rpartition(f"/{max(same, key=len)}")[0]
                advice += f"\nOnly if that is the file meant, add data.path_prefix={prefix}"
            sheet.refuse(file == code, sheet.file_column, fault, advice)


def one_row_a_file(sheet: Sheet, file: np.ndarray, labels: Any) -> tuple[np.ndarray, Any]:
    """The rows to use, and their labels: by class and then by file, as in folders."""
    _, rows, same = np.unique(file, return_index=True, return_inverse=True)
    if isinstance(labels, Tags):
        return rows, labels.joined(same)
    if len(rows) < len(file):
        torn = file[(labels != labels[rows][same]).reshape(len(file), -1).any(axis=1)]
        advice = "If each row gives one of an image's labels, add task=multilabel."
        fault = "conflict about one file"
        sheet.refuse(np.isin(file, torn), sheet.file_column, fault, advice * (labels.ndim == 1))
        log.info(f"{len(file) - len(rows):,} row(s) repeat an earlier one, and count once.")
    if labels.ndim == 1:
        rows = rows[np.argsort(labels[rows], kind="stable")]
    return rows, labels[rows]


def as_in_folders(files: Files) -> Iterator[bytes]:
    """The names that seed the holdout, so that it is the one that class folders would give."""
    names = files.names.as_bytes(composed)
    if files.labels.ndim > 1:
        return names
    by_class = np.array([f"{name}/".encode() for name in files.classes], object)
    folders = by_class[files.labels].tolist()
    return map(add, folders, map(bytes.removeprefix, names, folders))  # CLASS/NAME, for either form
