"""From a table's cells to targets: classes, several labels, or numbers."""

import re
from collections import Counter
from typing import Any

import numpy as np

from feedline.data.sources.cells import numbers
from feedline.data.sources.layout import few
from feedline.data.sources.spreadsheet import Sheet, fold
from feedline.errors import UserError
from feedline.extras import needs
from feedline.logs import log

with needs("pyarrow", "Reading a table"):
    import pyarrow as pa
    import pyarrow.compute as pc

YES, NO = {"1", "1.0", "1,0", "true", "yes"}, {"0", "0.0", "0,0", "false", "no"}
BLANK = "", "NA", "N/A", "NaN", "nan", "NULL"
FAILED_FORMULA = r"^#(N/[ABD]|NV|[¡¿]?[\p{Lu}/0]+[!?])$"  # #N/A or #REF!, in several languages
NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
MOST_RATINGS = 20  # more whole numbers than this, unless they count from 0 or 1, may be amounts
Targets = tuple[np.ndarray, list[str]]  # [N] class numbers, or [N, K]; and the classes


def distinct(cells: Any) -> tuple[list[str], np.ndarray]:
    """A column's different values, and which of them each row has."""
    coded = pc.dictionary_encode(cells.combine_chunks())
    return coded.dictionary.to_pylist(), numbers(coded.indices)


def some_values(cells: Any, count: int) -> list[str]:
    """The first `count` different ones. In a long column, the first rows often have them all."""
    values = cells[:1000].unique()
    return (values if len(values) >= count else cells.unique())[:count].to_pylist()


def is_yes_or_no(cells: Any) -> bool:
    values = set(map(fold, some_values(cells, 20))) - {""}
    return bool(values) and values <= YES | NO


def refuse_failed_formulas(sheet: Sheet, column: int) -> None:
    failed = numbers(pc.match_substring_regex(sheet.columns[column], FAILED_FORMULA))
    sheet.refuse(failed, column, f"have a formula's error as {sheet.header[column]}")


def read_targets(
    sheet: Sheet, columns: list[int], kind: str, classes: list[str] | None, separator: str | None
) -> Targets:
    for column in columns:
        refuse_failed_formulas(sheet, column)
    first = sheet.columns[columns[0]]
    if kind == "multilabel" and len(columns) == 1 and not is_yes_or_no(first):
        return from_lists(sheet, columns[0], classes, separator)
    blanks = [word for word in BLANK if word not in (classes or [])]
    for column in columns:
        is_blank = numbers(pc.is_in(sheet.columns[column], pa.array(blanks)))
        sheet.refuse(is_blank, column, f"have a blank {sheet.header[column]}")
    kind = guess_kind(sheet, columns, classes) if kind == "auto" else kind
    if kind == "multilabel":
        return from_flags(sheet, columns, classes)
    if kind == "regression":
        return np.column_stack([as_numbers(sheet, column) for column in columns]), []
    if len(columns) > 1:
        return from_one_hot(sheet, columns, classes)
    values, rows = distinct(first)
    labels, classes = as_classes(values, np.bincount(rows), classes)
    unknown = labels[rows] < 0
    sheet.refuse(unknown, columns[0], f"name none of the classes, which are {few(classes)}")
    return labels[rows], classes


def guess_kind(sheet: Sheet, columns: list[int], classes: list[str] | None) -> str:
    names, cells = few([sheet.header[k] for k in columns]), sheet.columns[columns[0]]
    if len(columns) > 1:
        if all(is_yes_or_no(sheet.columns[column]) for column in columns):
            raise UserError(
                f"The columns {names} hold yes or no. Add task=multilabel, or task=classification "
                "if each row has exactly one yes."
            )
        return "regression"
    values = cells.unique()
    numeric = numbers(pc.match_substring_regex(values, f"^{NUMBER}$"))
    if classes or is_yes_or_no(cells):
        return "classes"
    if numeric.mean() <= 0.5:
        if pc.any(pc.match_substring_regex(values, "[|;]")).as_py():
            raise UserError(f"{names} holds lists. Add task=multilabel, or task=classification.")
        return "classes"
    if pc.any(pc.match_substring_regex(values.filter(numeric), "[.,eE]")).as_py():
        whole_anyway = pc.all(pc.match_substring_regex(values, r"^\d+([.,]0)?$")).as_py()
        lists = sheet.delimiter == "," and pc.any(pc.match_substring(values, ",")).as_py()
        if lists or (whole_anyway and len(values) <= MOST_RATINGS):
            other = "multilabel" if lists else "classification"
            raise UserError(
                f"{names} could hold amounts, or not. Add task=regression or task={other}."
            )
        return "regression"
    whole = sorted(map(int, values.filter(numeric).to_pylist()))
    if len(whole) > MOST_RATINGS and (whole[0] > 1 or whole[-1] - whole[0] >= len(whole)):
        raise UserError(
            f"{names} has {len(whole):,} different whole numbers, which could be amounts or "
            "classes. Add task=regression or task=classification."
        )
    log.info(f"The numbers in {names} are taken as classes. task=regression takes them as amounts.")
    return "classes"


def as_classes(values: list[str], counts: np.ndarray, classes: list[str] | None) -> Targets:
    """Each value's class number, or -1. Cat is cat and 1.0 is 1, but A and a stay two classes."""

    def key(name: str) -> str:
        return re.sub(r"^(\d+)[.,]0$", r"\1", fold(name)) if len(name) > 1 else name

    if not classes:
        usual = {key(values[k]): values[k] for k in np.argsort(counts, kind="stable")}
        if merged := sorted(set(values) - set(usual.values())):
            log.info(f"These are other spellings of a class, and join it: {few(merged)}.")
        classes = sorted(usual.values())
    exact = {name: number for number, name in enumerate(classes)}
    loose = {key(name): number for name, number in exact.items()}
    return np.array([exact.get(v, loose.get(key(v), -1)) for v in values], np.int32), classes


def from_lists(
    sheet: Sheet, column: int, classes: list[str] | None, separator: str | None
) -> Targets:
    values, rows = distinct(sheet.columns[column])
    values = [re.sub(r"""['"]""", "", v[1:-1]) if v[:1] + v[-1:] == "[]" else v for v in values]
    values = ["" if v in BLANK and v not in (classes or []) else v for v in values]
    separator = separator or next((s for s in "|;," if any(s in v for v in values)), " ")
    lists = [[name.strip() for name in v.split(separator) if name.strip()] for v in values]
    log.info(f"The labels in {sheet.header[column]} are separated by data.separator={separator!r}.")
    if are_flags(lists):
        classes = classes or list(map(str, range(len(lists[0]))))
        return (np.array(lists) == "1").astype(np.uint8)[rows], classes
    counts = Counter(name for names in lists for name in names)
    labels, classes = as_classes(list(counts), np.array(list(counts.values())), classes)
    number_of, flags = dict(zip(counts, labels)), np.zeros((len(lists), len(classes) + 1), np.uint8)
    for row, names in zip(flags, lists):
        row[[number_of[name] for name in names]] = 1  # the last place is for an unknown one
    sheet.refuse(flags[rows, -1] > 0, column, f"have a label that is not among {few(classes)}")
    if empty := np.count_nonzero(flags.max(axis=1)[rows] == 0):
        log.info(f"{empty:,} row(s) have a blank {sheet.header[column]}, which means no label.")
    return flags[rows, :-1], classes


def are_flags(lists: list[list[str]]) -> bool:
    """Whether each list has a 0 or a 1 for every label, and does not name labels."""
    width = len(lists[0])
    return width > 1 and all(len(each) == width and set(each) <= {"0", "1"} for each in lists)


def from_flags(sheet: Sheet, columns: list[int], classes: list[str] | None) -> Targets:
    if classes:  # in the checkpoint's order
        columns = [sheet.column_named(name, "The class") for name in classes]
    flags = np.zeros((len(sheet.lines), len(columns)), np.uint8)
    for place, column in enumerate(columns):
        values, rows = distinct(sheet.columns[column])
        known = np.array([fold(value) in YES | NO for value in values])
        sheet.refuse(~known[rows], column, f"have neither 0 nor 1 as {sheet.header[column]}")
        flags[:, place] = np.array([fold(value) in YES for value in values])[rows]
    return flags, classes or [sheet.header[column] for column in columns]


def from_one_hot(sheet: Sheet, columns: list[int], classes: list[str] | None) -> Targets:
    in_order = sorted(columns, key=sheet.header.__getitem__)  # as class folders would be
    flags, classes = from_flags(sheet, in_order, classes)
    fault = f"do not have exactly one of {few(classes)}, as a class must. Try task=multilabel"
    sheet.refuse(flags.sum(axis=1) != 1, sheet.file_column, fault)
    return flags.argmax(axis=1).astype(np.int32), classes


def as_numbers(sheet: Sheet, column: int) -> np.ndarray:
    cells = sheet.columns[column]

    def matching(pattern: str) -> np.ndarray:
        return numbers(pc.match_substring_regex(cells, pattern))

    sheet.refuse(~matching(f"^{NUMBER}$"), column, "do not hold a plain number")
    commas, thousands = matching(","), matching(r"^[-+]?[1-9]\d{0,2},\d{3}$")
    if matching(r"\.").any() or (sheet.delimiter != ";" and (commas == thousands).all()):
        sheet.refuse(commas, column, "have a comma that could mark decimals or thousands")
    points, grouped = matching(r"\."), matching(r"^[-+]?[1-9]\d{0,2}\.\d{3}$")
    if sheet.delimiter == ";" and (points == grouped).all():
        sheet.refuse(points, column, "have a point that could mark decimals or thousands")
    exact = pc.replace_substring(cells, ",", ".").cast(pa.float64())
    with np.errstate(over="ignore"):
        values = numbers(exact).astype(np.float32)
    sheet.refuse(~np.isfinite(values), column, "hold a number that is too large")
    return values
