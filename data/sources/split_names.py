"""The part that each sample or file is in, from its path or from a column. splits.py decides.

A source with a row for each sample goes through it in this order:

    parts = in_column(header, cells) if header else in_paths(paths, choice, labels)
    splits, role = by_row(parts, len(paths), where, training, choice)
    source = ...  # of the rows whose role is not "", so that no test label is ever read
    return holdout.fill(splits, source, is_val, draw)
"""

import fnmatch
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from os.path import commonpath
from pathlib import Path

import numpy as np

from feedline.data.sources.folder_faults import no_files
from feedline.data.sources.index import Listing, few, subfolders
from feedline.data.sources.splits import (
    ROLES,
    WHOLE,
    Choice,
    Splits,
    as_list,
    decide,
    is_usual,
    role_of,
)
from feedline.errors import UserError

NUMBERING = re.compile(r"-\d+-of-\d+.*|(^|[\W_])\d+(?![a-zA-Z\d])|\d+$")
ANY_ROLE = re.compile("|".join(ROLES))
SPLIT_HEADER = re.compile(r"(.+_)?(splits?|k?folds?)(_id|_name|_?\d+)?")
FLAG_HEADER = re.compile(r"is_?([a-z]+)(_.+)?")
TELLING_HEADERS = {"set", "subset", "usage", "partition", "dataset", "data_set", "phase", "stage"}
YES, NO = {"1", "1.0", "true", "yes", "y", "t"}, {"0", "0.0", "false", "no", "n", "f"}
PLAIN_TYPES = "string", "large_string", "dictionary", "int", "uint", "bool"  # of Arrow
ENOUGH_VALUES = 12  # of a column, to tell whether it holds splits
BLANK, OTHERS = "blank", "others"  # parts for the samples that name none

ColumnKey = str | int | bool | None  # data.split_column


def are_splits(root: Path, names: list[str], choice: Choice) -> bool:
    """For folders whose names alone do not tell. A split holds class folders, as others do."""
    typed = [name for key in choice for name in as_list(key)]
    if any(fnmatch.filter(names, pattern) for pattern in typed):
        return True
    if len(names) == 1 and is_usual(names[0]):
        return True
    telling = {name: set(subfolders(root / name)) for name in names if role_of(name)}
    deep = {name: inside for name, inside in telling.items() if inside}
    if len(set(map(role_of, deep))) > 1 or any(is_usual(n) and role_of(n) == "train" for n in deep):
        return True
    # Each of test/ and control/ may hold its own patients. test/cat/ beside cat/ is a split.
    return any(
        inside & {other, *subfolders(root / other)}
        for name, inside in deep.items()
        for other in names
        if other != name
    )


def in_paths(paths: Iterable[str], choice: Choice, classes: Collection[str] = ()) -> list[str]:
    """Each image's part, as in train/0.jpg or test_0.jpg; or [], if the paths state no split.

    A class may be named train, and a file test.jpg, so one such word is not enough.
    """
    paths = list(paths)
    if not names_parts(choice) and not ANY_ROLE.search("/".join(paths).lower()):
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
    return parts if stated or (names_parts(choice) and len(counts) > 1) else []


def in_file_names(paths: Iterable[str], choice: Choice) -> list[str]:
    """The same for files of many samples, such as train/0.tar or data/id_val-00-of-04.parquet."""
    parts = parts_of(list(paths), set())
    return parts if any(map(role_of, set(parts))) or names_parts(choice) else []


def files_in(root: Path, extensions: tuple[str, ...]) -> list[str]:
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")
    if not (names := list(Listing(extensions, spell=str).walk(root))):
        raise no_files(root, extensions)
    return names


def names_parts(choice: Choice) -> bool:
    return any(map(as_list, choice))


def parts_of(paths: list[str], classes: set[str]) -> list[str]:
    """In each path, the outermost name that suggests a role; or else just the outermost name."""
    pieces = [path.rpartition("/") for path in paths]
    shared = commonpath({folder.lstrip("/") for folder, _, _ in pieces} or [""])

    def telling(names: Iterable[str]) -> str | None:
        return next((n for n in names if n.casefold() not in classes and role_of(n)), None)

    @cache
    def part(folder: str, stem: str) -> str:
        own = [*filter(None, folder.lstrip("/").removeprefix(shared).split("/")), stem]
        return telling(own) or ("" if own[0].casefold() in classes else own[0]) or OTHERS

    stems = (NUMBERING.sub("", name.rpartition(".")[0] or name) for _, _, name in pieces)
    parts = [part(piece[0], stem.strip("-_. ")) for piece, stem in zip(pieces, stems)]
    # The folders that all paths share count last, and not at all if they lie above data.root.
    above = telling(reversed(shared.split("/"))) if paths and paths[0][:1] != "/" else None
    divided = len({role_of(name) for name in set(parts)} - {None}) > 1
    return [above] * len(parts) if above and not divided else parts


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
    names = {value: spelt[value.strip().casefold()] or BLANK for value in values}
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


def by_row(
    parts: list[str], count: int, where: object, training: bool, choice: Choice
) -> tuple[Splits, np.ndarray]:
    """The decision; and for each of `count` rows "train" or "val", or "" if it is not to be read.

    `parts` has each row's part, or is empty. Pass the rows that are read to holdout.fill.
    """
    splits = decide_rows(parts, where, training, choice)
    if not splits.parts:
        return splits, np.full(count, "train" if training else "val")
    return splits, roles_of_rows(parts, splits.wanted)


def decide_rows(parts: list[str], where: object, training: bool, choice: Choice) -> Splits:
    """`decide`, but no row is left out on a guess."""
    odd = sorted(name for name in set(parts) if not role_of(name))
    if training and odd and choice[0] != WHOLE and not names_parts(choice):
        raise UserError(
            f"{where} has {parts.count(odd[0]):,} sample(s) in the part {odd[0]}, which is not "
            "train, val or test. Name the parts to use with data.train_split, data.val_split and "
            f"data.test_split, from: {few(sorted(set(parts)), 12)}.\n"
            f"If they are not splits, pass data.train_split={WHOLE} to take the data as one."
        )
    return decide(parts, where, training, choice)


def roles_of_rows(parts: list[str], roles: dict[str, list[str]]) -> np.ndarray:
    """With `Splits.parts` as the roles, it shows the test rows too, as a check of groups needs."""
    by_part = {name: role for role, names in roles.items() for name in names}
    return np.array([by_part.get(part, "") for part in parts])


def masks(splits: Splits, parts: list[str], count: int) -> dict[str, np.ndarray]:
    """For each source to open, which of the `count` files or rows it has."""
    if not splits.parts:
        return {"train" if splits.training else "val": np.ones(count, bool)}
    role = roles_of_rows(parts, splits.wanted)
    return {split: role == split for split in splits.wanted}
