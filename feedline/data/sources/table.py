"""data=table: image files under a folder, labelled by a table. See docs/data.md."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import combinations, compress, product
from operator import add
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from feedline import keys
from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources import SplitKey
from feedline.data.sources.cells import AMBIGUOUS, MISSING, FileFinder, pc
from feedline.data.sources.index import (
    Files,
    Listing,
    Names,
    composed,
    few,
    is_clutter,
    read_file,
    require_folder,
)
from feedline.data.sources.parts import (
    ENOUGH_VALUES,
    NAMED_BY,
    ColumnKey,
    find_split_header,
    in_column,
    in_paths,
    refuse_conflict,
)
from feedline.data.sources.splits import (
    USUAL,
    Choice,
    NoLabels,
    Splits,
    decide_rows,
    divide,
    draw_holdout,
    role_of,
)
from feedline.data.sources.spreadsheet import Sheet, fold, read_sheet, stack
from feedline.data.sources.tags import Tags
from feedline.data.sources.targets import (
    LABEL_NAMES,
    NUMBER,
    TargetKeys,
    as_numbers,
    distinct,
    has_filled_cell,
    holds_flags,
    read_targets,
    refuse_failed_formulas,
    some_values,
)
from feedline.errors import UserError
from feedline.logs import log

Column = keys.Text | int
Columns = Annotated[list[Column], Field(min_length=1)]
SUFFIXES = ".csv", ".tsv", ".jsonl"
GROUP_HEADER = re.compile(r"(patient|subject|lesion)[\W_]?(id|no|number|name)?")
EXACT = 2**24  # float32 has every whole number up to this


@dataclass
class FilesWithFields(Files):
    """A source of image files whose samples also have further columns: data.fields."""

    columns: dict[str, Any]  # float32 arrays, or Arrow's strings
    rows: np.ndarray  # of each sample, in those

    def read(self, index: int) -> dict[str, Any]:  # type: ignore[override]
        target = None if self.labels is None else self.target(index)
        sample = {"image": read_file(self.name(index)), "target": target}
        for name, column in self.columns.items():
            cell = column[self.rows[index]]
            sample[name] = cell if isinstance(column, np.ndarray) else cell.as_py()
        return sample


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    table: keys.Text | None = None,
    file_column: Column | None = None,
    label_column: Column | Columns | Literal[False] | None = None,
    split_column: Column | bool | None = None,
    group_column: Column | Literal[False] | None = None,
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
    list_fields: list[keys.Text] | None = None,
) -> Splits:
    """Return the sources of a table's rows, by split. conf/data/table.yaml explains the keys."""
    require_folder(root)
    paths = [Path(table)] if table else find_tables(root)
    finder = FileFinder(root, Listing(EXTENSIONS), outside=True)
    sheets = [read_sheet(path, finder, encoding, delimiter, file_column) for path in paths]
    sheets = labelled_sheets(sheets, root)
    sheet = stack(sheets)
    sheet.refuse_long_rows()
    file = np.concatenate([each.files(finder, path_prefix) for each in sheets])  # one for each row

    split_at = find_split_column(sheet, split_column, label_column)
    group_at = None
    if group_column is not None and group_column is not False:
        group_at = sheet.column_named(group_column, "data.group_column")
    further = {sheet.column_named(name, "data.fields") for name in fields or ()}
    taken = {sheet.file_column, split_at, group_at, *further}
    names = label_names(sheet, label_column, taken, optional=bool(fields))
    columns = [sheet.column_named(name, "data.label_column") for name in names]
    files_in, targets_in = sheet.header[sheet.file_column], few(names) or "none"
    log.info(f"In {sheet.name}, the column {files_in} names files, and {targets_in} the targets.")

    # The splits come before the targets, so that training never reads a test row's label.
    choice, parts, where, header = (train_split, val_split, test_split), [], sheet.name, ""
    if split_at is None:
        refuse_unknown_files(sheet, file, finder)
    if split_column is None or split_column is False:
        placed, found = sheet.subset(file >= 0), finder.names.take(file[file >= 0])
        parts = parts_by_place(placed, found, root, columns, choice)
    if split_at is not None:
        header, by_place = sheet.header[split_at], parts
        parts = parts_by_column(sheet, split_at, root)
        refuse_conflict(header, compress(parts, file >= 0), by_place)
        where += NAMED_BY.format(header)
    sources = decide_rows(parts, where, training, choice, header)
    role = sources.of_rows(parts, len(file))
    if sources.parts:
        rows_of = {split: np.isin(parts, own) for split, own in sources.parts.items()}
        refuse_overlap(sheet, rows_of, file, group_at)
        sheet, file, role = sheet.subset(role != ""), file[role != ""], role[role != ""]
    refuse_unknown_files(sheet, file, finder)
    if columns and not any(has_filled_cell(sheet.columns[column]) for column in columns):
        raise NoLabels(f"In {sheet.name}, the rows in use have nothing in {few(names)}.")

    target_keys = TargetKeys(targets, separator, blank_as, minus_one_as)
    given = asdict(target_keys)
    if columns:
        labels, classes = read_targets(sheet, columns, target_keys, classes, file)
    else:  # the rows are sorted and held out as those of one class are
        labels, classes = np.zeros(len(file), int), []
    inferred = {key: value for key, value in asdict(target_keys).items() if value != given[key]}
    if label_column is None:
        inferred["label_column"] = names[0] if len(names) == 1 else names or False
    rows, labels = one_row_per_file(sheet, file, labels)
    if training and (unlisted := len(finder.names) - len(rows)):  # scoring uses only one split
        log.info(f"{unlisted:,} image file(s) in {root} have no row in use, and are left out.")
    known = labels if columns else None
    files = Files(str(root), finder.names.take(file[rows]), known, classes, inferred=inferred)
    if fields or not columns:
        files = with_fields(files, sheet, fields or [], list_fields or [], file, rows)

    sources.fill(files, role[rows])
    if "val" not in sources:
        if group_at is None:
            held = draw_holdout(names_as_in_folders(files), labels, holdout)
        else:
            held = holdout_of_groups(sheet, group_at, rows, labels, holdout)
        if group_column is None:
            refuse_divided_group(sheet, rows, held, columns)
        sources.update(divide(files, held))
    return sources


def label_names(sheet: Sheet, given: Any, taken: set[int | None], optional: bool) -> list[str]:
    """Return the headers of the target columns: those `given`, or the obvious ones not `taken`."""
    if given is False:
        return []
    if given is not None:
        return list(map(str, given if isinstance(given, list) else [given]))
    free = [k for k, name in enumerate(sheet.header) if name and k not in taken]
    free = [k for k in free if has_filled_cell(sheet.columns[k])]
    if not free and not optional:
        raise NoLabels(f"{sheet.name} has no column with labels in it, beside the files' names.")
    named = [k for k in free if fold(sheet.header[k]) in LABEL_NAMES]
    if len(named) == 1:
        return [sheet.header[named[0]]]
    if len(free) == 1 or all(holds_flags(sheet.columns[k]) for k in free):
        return [sheet.header[k] for k in free]
    raise UserError(
        f"Choose data.label_column, or a [list,of,them], from the columns of {sheet.name}: "
        f"{', '.join(filter(None, sheet.header))}. Or false, for no targets."
    )


def refuse_unknown_files(sheet: Sheet, file: np.ndarray, finder: FileFinder) -> None:
    """Refuse the rows that name no image file, or several, and say what the folder has."""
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


def one_row_per_file(sheet: Sheet, file: np.ndarray, labels: Any) -> tuple[np.ndarray, Any]:
    """Return a row for each file, and its labels, sorted by class and file as folders are."""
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


def names_as_in_folders(files: Files) -> Iterator[bytes]:
    """Yield each file's name as CLASS/NAME, so that the holdout is that of class folders."""
    names = files.names.as_bytes(composed)
    if files.labels is None or files.labels.ndim > 1:
        return names
    by_class = np.array([f"{name}/".encode() for name in files.classes], object)
    folders = by_class[files.labels].tolist()
    return map(add, folders, map(bytes.removeprefix, names, folders))  # CLASS/NAME, for either form


def find_tables(root: Path) -> list[Path]:
    """Return the only table, or one for each split, such as train.csv or train/metadata.csv."""
    for pattern in "*", "*/metadata.*", "*/*", "*/*/metadata.*":
        found = (path for path in root.glob(pattern) if path.suffix.lower() in SUFFIXES)
        found = (path for path in found if not any(map(is_clutter, path.relative_to(root).parts)))
        if tables := sorted(path for path in found if path.stem != "sample_submission"):
            break
    if len(tables) != 1 and not 0 < len(tables) == len({part_of(t, root) for t in tables} - {""}):
        has = few([str(t.relative_to(root)) for t in tables]) or "no .csv, .tsv or .jsonl file"
        raise UserError(f"Name the table with data.table=FILE. {root} has {has}.")
    return tables


def part_of(table: Path, root: Path) -> str:
    """Return the name, of the table or of its folder in `root`, that suggests a split; or ""."""
    names = table.stem, table.parent.name if root in table.parent.parents else ""
    return next(filter(role_of, names), "")


def labelled_sheets(sheets: list[Sheet], root: Path) -> list[Sheet]:
    """Return the splits' tables, without a competition's test table, which has fewer columns."""
    widest = max(sheets, key=lambda sheet: len(sheet.header))
    for sheet in (odd := [sheet for sheet in sheets if sheet.header != widest.header]):
        both = f"{sheet.name} has the columns {sheet.header}, and {widest.name} {widest.header}"
        if role_of(part_of(sheet.paths[0], root)) != "test":
            raise UserError(f"{both}. Make them alike, or name one table with data.table=FILE.")
        log.info(f"{both}, so the first is not used.")
    return [sheet for sheet in sheets if sheet not in odd]


def find_split_column(sheet: Sheet, key: ColumnKey, labels: Any) -> int | None:
    """Return the index of the column that states the split, if any. `labels` cannot be it."""
    if key is None or isinstance(key, bool):
        labels = np.ravel(labels or list(LABEL_NAMES))  # Classes may be named valid and test.
        taken = {fold(name) for name in (sheet.header[sheet.file_column], *labels)}
        values = (some_values(cells, ENOUGH_VALUES) for cells in sheet.columns)
        free = {name: each for name, each in zip(sheet.header, values) if fold(name) not in taken}
        key = find_split_header(free, key)
    return None if key is None else sheet.column_named(key, "data.split_column")


def parts_by_column(sheet: Sheet, column: int, root: Path) -> list[str]:
    """Return each row's part, as the split column states it.

    A column of folds divides train.csv, and leaves test.csv beside it whole.
    """
    parts = in_column(sheet.header[column], sheet.columns[column].to_pylist())
    for number, path in enumerate(sheet.paths if sheet.paths[1:] else []):
        if role_of(name := part_of(path, root)) == "test":
            parts = [name if k == number else part for part, k in zip(parts, sheet.tables)]
    return parts


def parts_by_place(
    sheet: Sheet, files: Names, root: Path, labels: list[int], choice: Choice
) -> list[str]:
    """Return each row's part, by its file's path and its table's name; or [], if they state none.

    val.csv may list files in train/. But train.csv does not make those in test/ training files.
    """
    classes = some_values(sheet.columns[labels[0]], 10_000) if labels else []
    by_path = in_paths(files, choice, classes)
    own = [part_of(path, root) for path in sheet.paths]
    if by_path:
        own = [name if role_of(name) != "train" else "" for name in own]
    return [own[k] or by_path[row] for row, k in enumerate(sheet.tables)] if any(own) else by_path


def refuse_divided_group(
    sheet: Sheet, rows: np.ndarray, held: np.ndarray, labels: list[int]
) -> None:
    """Refuse a holdout that has a patient or the like on both sides. `labels` are no groups."""
    for column, header in enumerate(sheet.header):
        if column not in labels and GROUP_HEADER.fullmatch(fold(header)):
            cells = np.array(sheet.columns[column].to_pylist())[rows]
            if divided := sorted(set(cells[held]) & set(cells[~held]) - {""}):
                raise UserError(
                    f"{header} {few(divided)} would be both trained and validated on, which "
                    "flatters the scores. To keep each on one side, add "
                    f"{shlex.quote(f'data.group_column={header}')}\n"
                    "If the rows are independent, add data.group_column=false"
                )


def read_groups(sheet: Sheet, column: int) -> tuple[list[str], np.ndarray]:
    """Return the groups' names, and each row's group. P3 is p3, since joining two cannot leak."""
    refuse_failed_formulas(sheet, column)
    values, rows = distinct(sheet.columns[column])
    sheet.refuse(np.array([not value for value in values])[rows], column, "have a blank group")
    _, firsts, groups = np.unique(list(map(fold, values)), return_index=True, return_inverse=True)
    return [values[k].casefold() for k in firsts], groups[rows]


def refuse_overlap(
    sheet: Sheet, rows_of: dict[str, np.ndarray], files: np.ndarray, column: int | None
) -> None:
    """Refuse a file or a group that is in two splits. `rows_of` has a mask for each split."""
    kinds = {"name a file": (sheet.file_column, files)}
    if column is not None:
        kinds["belong to a group"] = column, read_groups(sheet, column)[1]
    pairs = combinations([split for split in USUAL if split in rows_of], 2)
    for (kind, (shown, owner)), (one, other) in product(kinds.items(), pairs):
        both = np.isin(owner, owner[rows_of[one]]) & np.isin(owner, owner[rows_of[other]])
        sheet.refuse(both & (owner >= 0), shown, f"{kind} that is in {one} and in {other}")


def holdout_of_groups(
    sheet: Sheet, column: int, rows: np.ndarray, labels: np.ndarray, share: float
) -> np.ndarray:
    """Return a mask of the `rows` to hold out: a share of the groups, each with all of its rows."""
    names, group = read_groups(sheet, column)
    strata = np.zeros(len(names), int)
    if labels.ndim == 1:  # a group counts under its rarest class
        rarity = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
        np.maximum.at(strata, group[rows], rarity[labels])
    return draw_holdout(map(str.encode, names), strata, share)[group[rows]]


def with_fields(
    files: Files,
    sheet: Sheet,
    names: list[str],
    text: list[str],
    file: np.ndarray,
    rows: np.ndarray,
) -> Files:
    """Return the files with the named columns as further fields. Those in `text` hold no numbers.

    `file` has the index of each row's file, and `rows` the one row that stands for each sample.
    """
    if taken := {"image", "target", "mask"} & set(names):
        raise UserError(f'data.fields cannot have "{min(taken)}", which has a meaning of its own.')
    _, first, same = np.unique(file, return_index=True, return_inverse=True)
    columns = {}
    for name in names:
        cells = sheet.columns[column := sheet.column_named(name, "data.fields")]
        # A few cells such as N/A do not make text of a column of numbers.
        numbers = pc.match_substring_regex(cells.filter(pc.not_equal(cells, "")), f"^{NUMBER}$")
        if name in text or (pc.mean(numbers).as_py() or 0) < 0.5:
            columns[name], values = cells, distinct(cells)[1]
        else:
            columns[name] = values = as_numbers(sheet, column)
            sheet.refuse(np.abs(values) > EXACT, column, "hold a number that float32 would round")
        sheet.refuse(values != values[first][same], column, "conflict about one file")
    return FilesWithFields(**vars(files), columns=columns, rows=rows)
