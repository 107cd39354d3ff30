"""Finds the part, such as train or val2017, that each sample's path or a column states."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from os.path import commonpath
from typing import Any

from feedline.data.sources.index import few
from feedline.data.sources.splits import ROLES, Choice, as_list, is_usual, role_of
from feedline.errors import UserError

NUMBERING = re.compile(r"-\d+-of-\d+.*|(^|[\W_])\d+(?![a-zA-Z\d])|\d+$")
ANY_ROLE = re.compile("|".join(ROLES))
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


def in_paths(paths: Iterable[str], choice: Choice, classes: Collection[str] = ()) -> list[str]:
    """Return each image's part, as in train/0.jpg or test_0.jpg; or [], if no split is stated.

    A class may be named train, and a file test.jpg, so one such word is not enough.
    """
    paths, is_named = list(paths), any(map(as_list, choice))
    if not is_named and not ANY_ROLE.search("/".join(paths).lower()):
        return []  # the quick way
    counts = Counter(parts := parts_of(paths, {name.casefold() for name in classes}))
    roles = {name: role for name in counts if (role := role_of(name))}
    apart = {name for name, role in roles.items() if role != "train"}
    plain = set(filter(is_usual, apart))
    telling = set(filter(is_usual, counts)) if len(counts) > 1 else plain  # as a folder's name
    if any(f"{part}/" in path for part, path in zip(parts, paths) if part in telling):
        return parts
    mostly = 2 * sum(counts[name] for name in roles) > len(parts)
    stated = mostly and (plain or (apart and "train" in roles.values()))
    return parts if stated or (is_named and len(counts) > 1) else []


def in_file_names(paths: Iterable[str], choice: Choice) -> list[str]:
    """Return each shard's part, as in train/0.tar or id_val-00-of-04.parquet; or [], if none."""
    parts = parts_of(list(paths), set())
    return parts if any(map(role_of, set(parts))) or any(map(as_list, choice)) else []


def parts_of(paths: list[str], classes: set[str]) -> list[str]:
    """Return each path's outermost name that suggests a role, or else just its outermost name."""
    pieces = [path.rpartition("/") for path in paths]
    shared = commonpath({folder.lstrip("/") for folder, _, _ in pieces} or [""])

    def telling(names: Iterable[str]) -> str | None:
        return next((n for n in names if n.casefold() not in classes and role_of(n)), None)

    @cache
    def part(folder: str, stem: str) -> str:
        own = [*filter(None, folder.lstrip("/").removeprefix(shared).split("/")), stem]
        return telling(own) or ("" if own[0].casefold() in classes else own[0]) or "others"

    stems = (NUMBERING.sub("", name.rpartition(".")[0] or name) for _, _, name in pieces)
    parts = [part(piece[0], stem.strip("-_. ")) for piece, stem in zip(pieces, stems)]
    # The folders that all paths share count last, and not at all if they lie above data.root.
    above = telling(reversed(shared.split("/"))) if paths and paths[0][:1] != "/" else None
    divided = len({role_of(name) for name in set(parts)} - {None}) > 1
    return [above] * len(parts) if above and not divided else parts


def find_split_header(columns: Mapping[str, Collection[str]], key: ColumnKey = None) -> str | None:
    """Return the header of the column that states the split, where data.split_column names none.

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
        if key is None and (SPLIT_HEADER.fullmatch(header) or role_of_flag(header, values)):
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
    if len(found) > 1 or any(
        is_usual(name) and role_of_flag(name, columns[name]) for name in found
    ):
        raise UserError(f"Choose data.split_column from: {few(found)}. Or false, for none of them.")
    return found[0] if found else None


def plain_header(header: str) -> str:
    """Return a header in snake case: Data Split (2) and dataSplit_2 both become data_split_2."""
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", header).strip("_").casefold()


def role_of_flag(header: str, values: Collection[str]) -> str | None:
    """Return the role that a yes stands for in a column such as is_valid; or None, for others."""
    match = FLAG_HEADER.fullmatch(header := plain_header(header))
    role = role_of(match[1]) if match else role_of(header) if is_usual(header) else None
    is_flag = {value.casefold() for value in values} <= YES | NO | {""}
    return role if is_flag else None


def in_column(header: str, cells: Sequence[str]) -> list[str]:
    """Return each row's part, from a split column. Train and train are one, and 1.0 is 1."""
    values = sorted(set(cells))
    spelt = {value.strip().casefold(): value.strip().removesuffix(".0") for value in values}
    names = {value: spelt[value.strip().casefold()] or "blank" for value in values}
    if role := role_of_flag(header, values):
        other = "test" if role == "train" else "train"
        names |= {value: role if value.casefold() in YES else other for value in values if value}
    return [names[cell] for cell in cells]


def refuse_conflict(header: str, by_column: Iterable[str], by_path: Iterable[str]) -> None:
    """Refuse a column that moves samples out of the val or test part that their paths state.

    This is for a column that the user did not name. It may divide train/, and change nothing else.
    """
    for cell, part in sorted(set(zip(by_column, by_path))):
        if role_of(part) in ("val", "test") and role_of(cell) != role_of(part):
            raise UserError(
                f"The column {header} has {cell} for samples whose path says {part}. Pass "
                f"data.split_column={header} to follow the column, or false to follow the paths."
            )


def find_in_arrow(
    types: Mapping[str, Any], values: Callable[[str], Collection[str]], key: ColumnKey
) -> str | None:
    """Return the header of the split column, if any, among columns that have Arrow's types.

    `values` reads one column, as text.
    """
    if isinstance(key, str) and key not in types:
        raise UserError(f"Choose data.split_column from: {', '.join(types) or 'no columns'}.")
    if key is not None:
        return str(key) if key else None
    plain = [name for name, kind in types.items() if str(kind).startswith(PLAIN_TYPES)]
    return find_split_header({name: set(values(name)) for name in plain})


def as_text(column: Any, class_names: Sequence[str]) -> list[str]:
    """Return an Arrow column's cells as text, with a ClassLabel's numbers as its `class_names`."""
    names = {None: ""} | dict(enumerate(class_names))
    return [str(names.get(cell, cell)) for cell in column.to_pylist()]
