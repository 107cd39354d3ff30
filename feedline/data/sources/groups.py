"""data.group_column: keeps the rows of a patient or a site in one split of a table."""

from itertools import combinations, product

import numpy as np

from feedline.data.sources.holdout import choose
from feedline.data.sources.splits import USUAL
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
    _, firsts, groups = np.unique(list(map(fold, values)), return_index=True, return_inverse=True)
    return [values[k].casefold() for k in firsts], groups[rows]


def refuse_divided(
    sheet: Sheet, rows_of: dict[str, np.ndarray], files: np.ndarray, column: int | None
) -> None:
    """Neither a file nor a group may be in two splits. `rows_of` has a mask for each split."""
    kinds = {"name a file": (sheet.file_column, files)}
    if column is not None:
        kinds["belong to a group"] = column, read_groups(sheet, column)[1]
    pairs = combinations([split for split in USUAL if split in rows_of], 2)
    for (kind, (shown, owner)), (one, other) in product(kinds.items(), pairs):
        both = np.isin(owner, owner[rows_of[one]]) & np.isin(owner, owner[rows_of[other]])
        sheet.refuse(both & (owner >= 0), shown, f"{kind} that is in {one} and in {other}")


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
