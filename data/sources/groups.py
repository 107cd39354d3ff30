"""data.group_column: keeps the rows of a patient or a site in one split of a table."""

import numpy as np

from feedline.data.sources.holdout import choose
from feedline.data.sources.spreadsheet import Sheet, fold
from feedline.data.sources.targets import distinct, refuse_failed_formulas
from feedline.logs import log

GROUP_WORDS = "patient", "subject", "lesion", "site", "hospital"


def suggest_column(sheet: Sheet) -> None:
    if hints := [name for name in sheet.header if any(word in fold(name) for word in GROUP_WORDS)]:
        log.info(f"To keep each {hints[0]} on one side of the split: data.group_column={hints[0]}")


def read_groups(sheet: Sheet, column: int) -> tuple[list[str], np.ndarray]:
    """The groups' names, and each row's group. P3 and p3 are one, since joining two cannot leak."""
    refuse_failed_formulas(sheet, column)
    values, rows = distinct(sheet.columns[column])
    sheet.refuse(np.array([not value for value in values])[rows], column, "have a blank group")
    numbers: dict[str, int] = {}
    groups = np.array([numbers.setdefault(fold(value), len(numbers)) for value in values])
    return list(numbers), groups[rows]


def refuse_divided(sheet: Sheet, column: int, split: np.ndarray) -> None:
    """`split` has train, val or test for each row."""
    group = read_groups(sheet, column)[1]
    for one, other in ("train", "val"), ("train", "test"), ("val", "test"):
        both = np.intersect1d(group[split == one], group[split == other])
        fault = f"belong to a group that is in {one} and in {other}"
        sheet.refuse(np.isin(group, both), column, fault)


def choose_whole(
    sheet: Sheet, column: int, rows: np.ndarray, labels: np.ndarray, share: float
) -> np.ndarray:
    """A mask of those `rows` to hold out: a share of the groups, each with all of its rows."""
    names, group = read_groups(sheet, column)
    strata = np.zeros(len(names), int)
    if labels.ndim == 1:  # a group counts under its rarest class
        rarity = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
        np.maximum.at(strata, group[rows], rarity[labels])
    return choose(map(str.encode, names), strata, share)[group[rows]]
