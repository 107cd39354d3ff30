"""The part that each row is in, as a column of a table, a Parquet file or a Dataset states it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from feedline.data.sources.index import few
from feedline.data.sources.splits import is_usual, role_of
from feedline.errors import UserError

SPLIT_HEADER = re.compile(r"(.+_)?(splits?|k?folds?)(_id|_name|_?\d+)?")
FLAG_HEADER = re.compile(r"is_?([a-z]+)(_.+)?")
TELLING_HEADERS = {"set", "subset", "usage", "partition", "dataset", "data_set", "phase", "stage"}
YES, NO = {"1", "1.0", "true", "yes", "y", "t"}, {"0", "0.0", "false", "no", "n", "f"}
PLAIN_TYPES = "string", "large_string", "dictionary", "int", "uint", "bool"  # of Arrow
ENOUGH_VALUES = 12  # of a column, to tell whether it holds splits

ColumnKey = str | int | bool | None  # data.split_column


def find_column(columns: Mapping[str, Collection[str]], key: ColumnKey = None) -> str | None:
    """The header of the column that states the split, where data.split_column names none.

    `columns` has, by header, each column's distinct values as text. ENOUGH_VALUES of them do.
    `key=True` accepts only train, val and test, or is_valid: what checkpoint format 2 followed.
    """

    def states_it(header: str, values: Collection[str]) -> bool:
        header, roles = plain_header(header), {role_of(value) for value in values}
        if key is True:
            by_header = header in ("split", "is_valid")
        else:
            by_header = bool(SPLIT_HEADER.fullmatch(header) or flagged(header, values))
            by_header |= header in ("partition", "subset", "set") and set(values) <= set("0123")
        if by_header or len(values) >= ENOUGH_VALUES or (key is True and None in roles):
            return by_header
        # A column of vehicles may hold train, so one such word is enough only under a telling name.
        return len(roles - {None}) > (header not in TELLING_HEADERS)

    if key is False:
        return None
    found = [name for name, values in columns.items() if any(values) and states_it(name, values)]
    if len(found) > 1:
        raise UserError(f"Choose data.split_column from: {few(found)}. Or false, for none of them.")
    return found[0] if found else None


def plain_header(header: str) -> str:
    return re.sub(r"\W+", "_", header.strip().casefold())


def flagged(header: str, values: Collection[str]) -> str | None:
    """The role that a yes stands for, in a column such as is_valid or is_training_image."""
    match = FLAG_HEADER.fullmatch(header := plain_header(header))
    role = role_of(match[1]) if match else role_of(header) if is_usual(header) else None
    is_flag = {value.casefold() for value in values} <= YES | NO | {""}
    return role if is_flag and (match or role == "train") else None


def in_column(header: str, cells: Sequence[str]) -> list[str]:
    """Each row's part. Train and train are one."""
    values = sorted(set(cells))
    spelt = {value.strip().casefold(): value.strip() for value in values}
    names = {value: spelt[value.strip().casefold()] or "blank" for value in values}
    if role := flagged(header, values):
        other = "test" if role == "train" else "train"
        names |= {value: role if value.casefold() in YES else other for value in values if value}
    return [names[cell] for cell in cells]


def refuse_conflict(header: str, by_column: list[str], by_path: list[str]) -> None:
    """For a column that the user did not name. It may divide train/, and change nothing else."""
    for cell, part in sorted(set(zip(by_column, by_path))):
        if role_of(part) in ("val", "test") and role_of(cell) != role_of(part):
            raise UserError(
                f"The column {header} has {cell} for samples whose path says {part}. Pass "
                f"data.split_column={header} to follow the column, or false to follow the paths."
            )


def find_in_arrow(
    types: Mapping[str, Any], cells: Callable[[str], list[str]], key: ColumnKey
) -> str | None:
    """`find_column`, for columns that have Arrow's types. `cells` reads one, with `as_text`."""
    if isinstance(key, str) and key not in types:
        raise UserError(f"Choose data.split_column from: {', '.join(types) or 'no columns'}.")
    if key is not None:
        return str(key) if key else None
    plain = [name for name, kind in types.items() if str(kind).startswith(PLAIN_TYPES)]
    return find_column({name: set(cells(name)) for name in plain})


def as_text(column: Any, class_names: Sequence[str]) -> list[str]:
    """Hugging Face's ClassLabel stores numbers in place of its `class_names`."""
    names = {None: ""} | dict(enumerate(class_names))
    return [str(names.get(cell, cell)) for cell in column.to_pylist()]
