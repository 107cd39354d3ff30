"""The part that each row is in, as a column of a table, a Parquet file or a Dataset states it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from feedline.data.sources.index import few
from feedline.data.sources.splits import is_usual, role_of
from feedline.errors import UserError

SPLIT_HEADER = re.compile(
    r"(.+_)?(splits?(_.+|\d+)?|k?folds?(_id|_name|_?\d+)?|train_?(or_)?(val|valid|test)(_test)?)"
)
FLAG_HEADER = re.compile(r"(?:is_?|in_|for_)([a-z]+)(_.+)?")
CODES = {"0", "1", "2", "3", "tr", "va", "te", "ts"}  # for splits, under a header such as subset
TELLING_HEADERS = {"set", "subset", "usage", "partition", "dataset", "data_set", "phase", "stage"}
YES, NO = {"1", "1.0", "true", "yes", "y", "t"}, {"0", "0.0", "false", "no", "n", "f"}
PLAIN_TYPES = "string", "large_string", "dictionary", "int", "uint", "bool", "double"  # of Arrow
ENOUGH_VALUES = 12  # of a column, to tell whether it holds splits
NAMED_BY = ", with its column {} (data.split_column=false ignores that),"  # for messages

ColumnKey = str | int | bool | None  # data.split_column


def find_column(columns: Mapping[str, Collection[str]], key: ColumnKey = None) -> str | None:
    """The header of the column that states the split, where data.split_column names none.

    `columns` has, by header, each column's distinct values as text. ENOUGH_VALUES of them do.
    `key=True` accepts only train, val and test, or is_valid: what checkpoint format 2 followed.
    """

    def states_it(header: str, values: Collection[str]) -> bool:
        roles = {role_of(value) for value in values}
        if key is True:
            is_usual_header = re.sub(r"\W+", "_", header.casefold()) in ("split", "is_valid")
            if is_usual_header or None in roles:
                return is_usual_header
        header = plain_header(header)
        if key is None and (SPLIT_HEADER.fullmatch(header) or flagged(header, values)):
            return True
        if header in ("partition", "subset", "set") and set(values) <= CODES:
            return True
        roles |= {"train" for value in values if plain_header(value) in ("trainval", "train_val")}
        # A column of vehicles may hold train, so one such word is enough only under a telling name.
        needed = 1 if header in TELLING_HEADERS else 2
        return len(values) < ENOUGH_VALUES and len(roles - {None}) >= needed

    if key is False:
        return None
    found = [name for name, values in columns.items() if any(values) and states_it(name, values)]
    # Flags under a bare word, such as train or valid, may as well be a label.
    if len(found) > 1 or any(is_usual(name) and flagged(name, columns[name]) for name in found):
        raise UserError(f"Choose data.split_column from: {few(found)}. Or false, for none of them.")
    return found[0] if found else None


def plain_header(header: str) -> str:
    """Data Split (2) and dataSplit_2 both become data_split_2."""
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", header).strip("_").casefold()


def flagged(header: str, values: Collection[str]) -> str | None:
    """The role that a yes stands for, in a column such as is_valid or is_training_image."""
    match = FLAG_HEADER.fullmatch(header := plain_header(header))
    role = role_of(match[1]) if match else role_of(header) if is_usual(header) else None
    is_flag = {value.casefold() for value in values} <= YES | NO | {""}
    return role if is_flag else None


def in_column(header: str, cells: Sequence[str]) -> list[str]:
    """Each row's part. Train and train are one, and 1.0 is 1."""
    values = sorted(set(cells))
    spelt = {value.strip().casefold(): value.strip().removesuffix(".0") for value in values}
    names = {value: spelt[value.strip().casefold()] or "blank" for value in values}
    if role := flagged(header, values):
        other = "test" if role == "train" else "train"
        names |= {value: role if value.casefold() in YES else other for value in values if value}
    return [names[cell] for cell in cells]


def refuse_conflict(header: str, by_column: Iterable[str], by_path: Iterable[str]) -> None:
    """For a column that the user did not name. It may divide train/, and change nothing else."""
    for cell, part in sorted(set(zip(by_column, by_path))):
        if role_of(part) in ("val", "test") and role_of(cell) != role_of(part):
            raise UserError(
                f"The column {header} has {cell} for samples whose path says {part}. Pass "
                f"data.split_column={header} to follow the column, or false to follow the paths."
            )


def find_in_arrow(
    types: Mapping[str, Any], values: Callable[[str], Collection[str]], key: ColumnKey
) -> str | None:
    """`find_column`, for columns that have Arrow's types. `values` reads one, as text."""
    if isinstance(key, str) and key not in types:
        raise UserError(f"Choose data.split_column from: {', '.join(types) or 'no columns'}.")
    if key is not None:
        return str(key) if key else None
    plain = [name for name, kind in types.items() if str(kind).startswith(PLAIN_TYPES)]
    return find_column({name: set(values(name)) for name in plain})


def as_text(column: Any, class_names: Sequence[str]) -> list[str]:
    """Hugging Face's ClassLabel stores numbers in place of its `class_names`."""
    names = {None: ""} | dict(enumerate(class_names))
    return [str(names.get(cell, cell)) for cell in column.to_pylist()]
