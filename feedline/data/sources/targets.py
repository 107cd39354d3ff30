"""Turns a table's cells into targets: classes, several labels, or numbers."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from feedline.data.sources.cells import pa, pc, to_numpy
from feedline.data.sources.index import few
from feedline.data.sources.spreadsheet import Sheet, fold
from feedline.data.sources.tags import Tags
from feedline.errors import UserError
from feedline.logs import log

LABEL_NAMES = {"label", "labels", "class", "classes", "target", "targets", "category", "tags"}
FLAGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0, "-1": -1}
BLANK = {"", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null"}
FAILED_FORMULA = r"^#(N/[ABD]|NV|[¡¿]?[\p{Lu}/0]+[!?])$"  # #N/A or #REF!, in several languages
NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
LIST_OR_AMOUNT = r"[|;,]|^\[.*\]$|^\W*\d+\.\d+\D*$"  # such as a|b, ['a'], $1.50 or 1.5 kg
MOST_RATINGS = 20  # more whole numbers than this, unless they count from 0 or 1, may be amounts
Targets = tuple[Any, list[str]]  # [N] class numbers, [N, K] or Tags; and the classes


@dataclass
class TargetKeys:
    """The keys that say what the cells mean. Reading fills in those that the cells settle."""

    targets: str
    separator: str | None
    blank_as: int | None
    minus_one_as: int | None


def distinct(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return a column's different values, and the index of each row's value among them."""
    coded = pc.dictionary_encode(cells.combine_chunks())
    return coded.dictionary.to_pylist(), to_numpy(coded.indices)


def some_values(cells: pa.Array, count: int) -> list[str]:
    """Return a column's first `count` different values. The first rows often have them all."""
    values = cells[:1000].unique()
    return (values if len(values) >= count else cells.unique())[:count].to_pylist()


def spelling(name: str) -> str:
    """Return the form in which class names are compared: Cat. is cat, 1.0 is 1, but A is not a."""
    return re.sub(r"^(-?\d+)[.,]0$|\.$", r"\1", fold(name)) if len(name) > 1 else name


def holds_flags(cells: pa.Array) -> bool:
    """Return whether a column holds only yes and no, in any of their spellings."""
    values = set(map(spelling, set(some_values(cells, 30)) - BLANK))
    return bool(values) and values <= FLAGS.keys()


def matching(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the cells in which the regular expression is found."""
    return to_numpy(pc.match_substring_regex(cells, pattern))


def refuse_failed_formulas(sheet: Sheet, column: int) -> None:
    failed = matching(sheet.columns[column], FAILED_FORMULA)
    sheet.refuse(failed, column, f"have a formula's error as {sheet.header[column]}")


def read_targets(
    sheet: Sheet, columns: list[int], keys: TargetKeys, classes: list[str] | None, files: np.ndarray
) -> Targets:
    """Return the rows' targets, and the classes. `files` has the index of each row's file."""
    for column in columns:
        refuse_failed_formulas(sheet, column)
    if keys.targets == "auto":
        keys.targets = guess_kind(sheet, columns, keys, classes)
    if keys.targets == "regression":
        return np.column_stack([as_numbers(sheet, column) for column in columns]), []
    if keys.targets == "classes":
        if len(columns) > 1:
            return from_one_hot(sheet, columns, keys, classes)
        if (keys.blank_as, keys.minus_one_as) != (None, None):
            flags, _ = from_flags(sheet, columns, keys, None)
            sheet.columns[columns[0]] = pa.chunked_array([flags[:, 0].astype(str)])
        return from_names(sheet, columns[0], classes)
    if len(columns) == 1 and (keys.separator or not holds_flags(sheet.columns[columns[0]])):
        return from_lists(sheet, columns[0], keys, classes, files)
    return from_flags(sheet, columns, keys, classes)


def guess_kind(
    sheet: Sheet, columns: list[int], keys: TargetKeys, classes: list[str] | None
) -> str:
    """Return "classes" or "regression" where the cells leave no doubt, and otherwise refuse."""
    names, cells = few([sheet.header[k] for k in columns]), sheet.columns[columns[0]]
    if len(columns) > 1:
        if all(holds_flags(sheet.columns[k]) for k in columns if has_filled_cell(sheet.columns[k])):
            raise UserError(
                f"The columns {names} hold yes or no. Add task=multilabel, or task=classification "
                "if each row has exactly one yes."
            )
        return "regression"
    held = set(map(spelling, some_values(cells, MOST_RATINGS)))
    is_whole = all(re.fullmatch(r"-1|\d+|", value) for value in held)
    if not classes and keys.minus_one_as is None and is_whole and {"-1", "0"} <= held:
        raise UserError(
            f"{names} has -1 beside 0, which often marks a row with no sure label. Remove those "
            "rows, or add data.minus_one_as=0 or 1, task=classification or task=regression."
        )
    if classes or holds_flags(cells):
        return "classes"
    values = cells.unique()
    is_number = matching(values, f"^{NUMBER}$")
    words = [value for value in values.filter(~is_number).to_pylist() if value not in BLANK]
    amounts = values.filter(is_number)
    lists = [value for value in words if re.search(LIST_OR_AMOUNT, value)]
    if lists := lists or spaced_lists(words + (amounts.to_pylist() if words else []), names):
        raise UserError(
            f"{names} has cells such as {lists[0]!r}, which could be several labels, one class or "
            "an amount. Add task=multilabel or task=classification, or write plain numbers."
        )
    if len(words) >= len(amounts):
        return "classes"
    could_be_lists = sheet.delimiter == "," and matching(amounts, ",").any()
    if has_decimals := matching(amounts, "[.,eE]").any():
        is_plain = len(values) > MOST_RATINGS or not matching(values, r"^\d+([.,]0)?$").all()
    else:
        whole = sorted(map(int, amounts.to_pylist()))
        counts_up = whole[0] <= 1 and whole[-1] - whole[0] < len(whole)
        is_plain = counts_up or len(whole) <= MOST_RATINGS
    if could_be_lists or not is_plain:
        other = "multilabel" if could_be_lists else "classification"
        raise UserError(f"{names} could hold amounts, or not. Add task=regression or task={other}.")
    if has_decimals:
        return "regression"
    log.info(f"The numbers in {names} are taken as classes. task=regression takes them as amounts.")
    return "classes"


def has_filled_cell(cells: pa.Array) -> bool:
    return some_values(cells, 2) != [""]


def spaced_lists(values: list[str], header: str = "") -> list[str]:
    """Return the values that could be labels with spaces between them: others have their words."""
    words = {fold(value): value for value in values}
    counts = Counter(word for value in words for word in set(value.split()))
    least = 1 if fold(header) == "tags" else 2
    return [v for k, v in words.items() if " " in k and min(counts[w] for w in k.split()) >= least]


def as_classes(counts: dict[str, int], classes: list[str] | None) -> Targets:
    """Return the class number of each name in `counts`, or -1; and the classes.

    If no classes are given, each takes its commonest spelling.
    """
    if not classes:
        usual = {spelling(n): n for n in sorted(counts, key=lambda n: (n.isprintable(), counts[n]))}
        if merged := sorted(counts.keys() - usual.values()):
            log.info(f"These are other spellings of a class, and join it: {few(merged)}.")
        classes = sorted(usual.values())
    exact = {name: number for number, name in enumerate(classes)}
    loose = {spelling(name): number for name, number in exact.items()}
    return np.array([exact.get(n, loose.get(spelling(n), -1)) for n in counts], np.int32), classes


def from_names(sheet: Sheet, column: int, given: list[str] | None) -> Targets:
    """Return the targets of a column that has one class's name in each cell."""
    values, rows = distinct(sheet.columns[column])
    is_blank = np.array([value in BLANK and value not in (given or []) for value in values])
    advice = "If a blank means 0 or 1, set data.blank_as." * holds_flags(sheet.columns[column])
    sheet.refuse(is_blank[rows], column, f"have a blank {sheet.header[column]}", advice)
    labels, classes = as_classes(dict(zip(values, np.bincount(rows))), given)
    sheet.refuse(labels[rows] < 0, column, f"name none of the classes, which are {few(classes)}")
    seen: dict[tuple[str, ...], str] = {}
    for name in [] if given else classes:
        if name != (other := seen.setdefault(labels_in_any_order(name), name)):
            raise UserError(
                f"{sheet.header[column]} has {other!r} and {name!r}, which list the same labels. "
                "Add task=multilabel or, if they are two classes, list both in data.classes."
            )
    return labels[rows], classes


def labels_in_any_order(name: str) -> tuple[str, ...]:
    """Return the labels that a name lists, sorted, so that a|b and b|a compare equal."""
    is_number = re.fullmatch(NUMBER, name)
    return (name,) if is_number else tuple(sorted(map(spelling, re.split(r" *[|;,] *", name))))


def from_lists(
    sheet: Sheet, column: int, keys: TargetKeys, classes: list[str] | None, files: np.ndarray
) -> Targets:
    """Return the multi-label targets of a column that has a list of labels in each cell."""
    values, rows = distinct(sheet.columns[column])
    values = ["" if v in BLANK and v not in (classes or []) else v for v in values]
    if not keys.separator:
        a_row_a_label = len(np.unique(files * len(values) + rows)) > len(np.unique(files))
        keys.separator = usual_separator(values, a_row_a_label)
        log.info(f"Labels in a cell are parted by data.separator={keys.separator!r}.")
    lists = [split(value, keys.separator) for value in values]
    if all(len(each) == len(lists[0]) > 1 and set(each) <= {"0", "1"} for each in lists):
        classes = classes or list(map(str, range(len(lists[0]))))  # a flag for every label
        return (np.array(lists) == "1").astype(np.uint8)[rows], classes
    counts = Counter(chain.from_iterable(lists))
    labels, classes = as_classes(counts, classes)
    unknown = {name for name, label in zip(counts, labels) if label < 0}
    has_unknown = np.array([not unknown.isdisjoint(names) for names in lists])
    sheet.refuse(has_unknown[rows], column, f"have a label that is not among {few(classes)}")
    if not classes:
        raise UserError(f"In {sheet.name}, no row has a label in {sheet.header[column]}.")
    number_of, lengths = dict(zip(counts, labels)), np.array(list(map(len, lists)))
    present = np.fromiter(map(number_of.get, chain.from_iterable(lists)), np.int32)
    return Tags(np.append(0, lengths.cumsum()), present, len(classes))[rows], classes


def usual_separator(values: list[str], a_row_a_label: bool) -> str:
    """Guess the separator between the labels in a cell.

    `a_row_a_label` says that some file has several rows with different values.
    """
    if mark := next((mark for mark in "|;," if any(mark in value for value in values)), None):
        return mark
    if a_row_a_label and (spaced := spaced_lists(values)):
        raise UserError(
            f"A file may have several rows, so {spaced[0]!r} could be one label, or several. Add "
            """"data.separator='|'" for one, or "data.separator=' '" for several."""
        )
    return "|" if a_row_a_label else " "


def split(cell: str, separator: str) -> list[str]:
    """Return the labels in a cell, which may also hold a list as Python or JSON writes it."""
    if cell[:1] + cell[-1:] == "[]":
        if quoted := re.findall(r"""(['"])(.+?)\1""", cell):
            return [name for _, name in quoted]
        cell = cell[1:-1]
    names = map(str.strip, cell.split(None if separator == " " else separator))
    return list(filter(None, names))


def from_flags(
    sheet: Sheet, columns: list[int], keys: TargetKeys, classes: list[str] | None
) -> Targets:
    """Return the [N, K] targets of columns that each hold a yes or a no."""
    if classes:  # in the checkpoint's order
        columns = [sheet.column_named(name, "The class") for name in classes]
    held = {FLAGS.get(spelling(v)) for k in columns for v in some_values(sheet.columns[k], 30)}
    if keys.minus_one_as is None and -1 in held and held <= {-1, 1}:
        keys.minus_one_as = 0  # Nothing else says no, as in CelebA.
    flags = np.zeros((len(sheet.lines), len(columns)), np.uint8)
    for place, column in enumerate(columns):
        values, rows = distinct(sheet.columns[column])
        name, blank, other = sheet.header[column], 2, 3
        flag = np.array([blank if v in BLANK else FLAGS.get(spelling(v), other) for v in values])
        sheet.refuse((flag == other)[rows], column, f"have neither 0 nor 1 as {name}")
        for code, means in (blank, keys.blank_as), (-1, keys.minus_one_as):
            flag[flag == code] = code if means is None else means
        advice = "Say what they mean: data.blank_as=0 or 1, and data.minus_one_as=0 or 1."
        sheet.refuse(~np.isin(flag, (0, 1))[rows], column, f"have a blank or -1 as {name}", advice)
        flags[:, place] = flag[rows]
    return flags, classes or [sheet.header[column] for column in columns]


def from_one_hot(
    sheet: Sheet, columns: list[int], keys: TargetKeys, classes: list[str] | None
) -> Targets:
    """Return the class numbers of columns of flags that have exactly one yes in each row."""
    in_order = sorted(columns, key=sheet.header.__getitem__)  # as class folders would be
    flags, classes = from_flags(sheet, in_order, keys, classes)
    fault = f"do not have exactly one of {few(classes)}, as a class must"
    sheet.refuse(flags.sum(axis=1) != 1, sheet.file_column, fault, "Try task=multilabel.")
    return flags.argmax(axis=1).astype(np.int32), classes


def as_numbers(sheet: Sheet, column: int) -> np.ndarray:
    """Return a column as float32, and refuse a number that could be read in two ways."""
    cells = sheet.columns[column]
    sheet.refuse(~matching(cells, f"^{NUMBER}$"), column, "do not hold a plain number")
    commas, thousands = matching(cells, ","), matching(cells, r"^[-+]?[1-9]\d{0,2},\d{3}$")
    points, grouped = matching(cells, r"\."), matching(cells, r"^[-+]?[1-9]\d{0,2}\.\d{3}$")
    if points.any() or (sheet.delimiter != ";" and (commas == thousands).all()):
        sheet.refuse(commas, column, "have a comma that could mark decimals or thousands")
    if sheet.delimiter == ";" and (points == grouped).all():
        sheet.refuse(points, column, "have a point that could mark decimals or thousands")
    exact = pc.replace_substring(cells, ",", ".").cast("float64")
    with np.errstate(over="ignore"):
        values = to_numpy(exact).astype(np.float32)
    sheet.refuse(~np.isfinite(values), column, "hold a number that is too large")
    return values
