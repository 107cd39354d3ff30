"""Decides, for every source, what trains, what validates and what is kept for the test.

A source finds the names of its data's parts: its folders, or words in its paths or in a column
(parts.py). `decide` gives each part its role. Where no part validates, `draw_holdout` sets a share
of each class aside. See docs/splits.md.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from feedline.data import plan
from feedline.data.sources import Source, SplitKey, as_source
from feedline.data.sources.index import composed, few
from feedline.errors import UserError
from feedline.logs import log

USUAL = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate", "validating"),
    "test": ("test", "testing"),
}
RARER = {"trn": "train", "dev": "val", "eval": "val", "evaluation": "val", "holdout": "test"}
ROLES = {word: role for role, words in USUAL.items() for word in words} | RARER
FILLERS = re.compile(r"([\W_\d]|set|data|images|split)+$")
WHOLE = "."  # as data.train_split: nothing in the data states a split
EVERY = "every"  # as any of the keys: all of the parts whose names suggest that role
FOLD = re.compile("(?<!scaf)fold(?!er)", re.IGNORECASE)

Choice = tuple[SplitKey, SplitKey, SplitKey]  # data.train_split, val_split and test_split
NO_KEYS = None, None, None
AS_ONE = f"pass data.train_split={WHOLE} to take the data as one."
NAME_THEM = "Name the parts to use with data.train_split, data.val_split and data.test_split"


class NoLabels(UserError):
    """A part has no targets, as a competition's test split has none."""


class Splits(dict[str, Any]):
    """The sources, by split. `parts` has the names that each role takes, if the data has any.

    The test split has no source here, so that nothing in a run can read it. It is opened when the
    run has finished, as mode=eval would open it.
    """

    def __init__(self, parts: dict[str, list[str]], training: bool) -> None:
        self.parts, self.training = parts, training
        # The role that mode=eval scores.
        self.scored = next((role for role in ("val", "test", "train") if role in parts), None)

    @property
    def wanted(self) -> dict[str, list[str]]:
        """The parts to open, by split. Training with no "val" needs a holdout."""
        parts = self.parts or {"train": [WHOLE]}
        if self.training:
            return {role: parts[role] for role in ("train", "val") if role in parts}
        return {"val": parts[self.scored or "train"]}

    def of_rows(self, parts: list[str], count: int) -> np.ndarray:
        """Return the split of each of `count` rows or files: "train", "val", or "" if unused."""
        if not self.parts:
            return np.full(count, "train" if self.training else "val")
        split_of = {name: split for split, names in self.wanted.items() for name in names}
        return np.array([split_of.get(part, "") for part in parts])

    def fill(self, source: Source, split_of_row: np.ndarray) -> None:
        """Give each wanted split its samples of `source`."""
        for split in self.wanted:
            rows = split_of_row == split
            self[split] = source if rows.all() else source.subset(rows)


def as_splits(returned: Mapping[str, Any], training: bool) -> Splits:
    """Return what a `splits` function gave as `Splits` of `Source`s. A plain dict has no parts."""
    splits = returned if isinstance(returned, Splits) else Splits({}, training)
    splits.update({split: as_source(source) for split, source in returned.items()})
    return splits


def as_list(key: SplitKey) -> list[str]:
    """Return the names, or the patterns, that a key such as data.val_split gives."""
    given = key if isinstance(key, list) else [key]
    return [str(name) for name in given if name not in (None, WHOLE, EVERY) and name is not False]


def role_of(name: str) -> str | None:
    """Return the role that a name such as Training, seg_train, val2017 or PublicTest suggests."""
    for piece in reversed(re.split(r"[-./]", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())):
        words = (FILLERS.sub("", word) for word in re.split(r"[\W_]", piece))
        if roles := {ROLES[word] for word in words if word in ROLES}:
            return roles.pop() if len(roles) == 1 else None  # train_val is neither
    return None


def is_usual(name: str) -> bool:
    """Return whether a name says no more than its role, as test_set does and test_tube does not."""
    return any(FILLERS.sub("", name.lower()) in words for words in USUAL.values())


def suggested(role: str, names: Iterable[str]) -> list[str]:
    """Return the plainest names that suggest the role: val before val2, and that before id_val."""
    found = [name for name in names if role_of(name) == role]
    return [n for n in found if n.lower() in USUAL[role]] or [*filter(is_usual, found)] or found


def without_role(names: Iterable[str]) -> list[str]:
    return [name for name in names if not role_of(name)]


def are_folds(names: list[str], column: str) -> bool:
    """Return whether the parts are plainly folds. 0, 1 and 2 alone may mean train, val and test."""
    return not suggested("train", names) and all(
        FOLD.search(f"{column} {name}") and name not in ("blank", "-1")  # those are in no fold
        for name in without_role(names)
    )


def decide(
    found: Iterable[str], where: object, training: bool, choice: Choice, column: str = ""
) -> Splits:
    """Give each part its role, and return `Splits` that have no sources yet.

    `found` has the parts' names, and is empty for data that states no split. `where` names the data
    in messages. `column` is the header of the column that states the parts, if one does.
    """
    if not training and as_list(choice[1]):
        choice = None, choice[1], None  # the others cannot matter
    keys = dict(zip(USUAL, choice))
    names = [] if keys["train"] == WHOLE else sorted(set(found))
    has = f"{where} has the parts {few(names, 12)}" if names else f"{where} states no split"
    parts = named_parts(names, keys, has)
    free = [name for name in names if not any(name in each for each in parts.values())]
    if training and keys["train"] is None and "val" in parts and are_folds(names, column):
        keys["train"] = EVERY
    for role in "val", "test", "train":
        if keys[role] == EVERY and (likely := [name for name in free if role_of(name) == role]):
            parts[role] = likely
        elif keys[role] == EVERY and role == "train" and (rest := without_role(free)):
            parts[role] = rest
        elif keys[role] is None and (likely := suggested(role, free)):
            is_needed = role != "test" if training else not parts
            if len(likely) == 1:
                parts[role] = likely
            elif is_needed:
                raise UserError(f"{has}. Choose data.{role}_split from: {few(likely)}, or {EVERY}.")
    if names:
        check_roles(names, parts, keys["val"], has, training)
    return Splits(parts, training)


def decide_rows(
    parts: list[str], where: object, training: bool, choice: Choice, column: str = ""
) -> Splits:
    """Call `decide` with each row's part, but refuse to leave rows out on a guess."""
    odd = sorted(without_role(set(parts)))
    if training and odd and choice[0] != WHOLE and not any(map(as_list, choice)):
        raise UserError(
            f"{where} has {parts.count(odd[0]):,} sample(s) in the part {odd[0]}. {NAME_THEM}, "
            f"from: {few(sorted(set(parts)), 12)}.\nIf they are not splits, {AS_ONE}"
        )
    return decide(parts, where, training, choice, column)


def named_parts(names: list[str], keys: dict[str, SplitKey], has: str) -> dict[str, list[str]]:
    """Return the parts that the keys name, by role. `has` describes the data in messages.

    A role's own name also finds a part that suggests it, as test finds Testing.
    """
    parts: dict[str, list[str]] = {}
    for role, key in keys.items():
        for each in as_list(key):
            matches = [name for name in names if name == each or fnmatchcase(name, each)]
            matches = matches or (suggested(each, names) if each in USUAL else [])
            if len(matches) != 1 and "*" not in each:
                raise UserError(f"data.{role}_split={each} must name one part, but {has}.")
            parts[role] = sorted({*parts.get(role, []), *matches})
        if as_list(key) and not parts[role]:
            raise UserError(f"data.{role}_split={key} names no part: {has}.")
    taken = [name for each in parts.values() for name in each]
    if twice := sorted({name for name in taken if taken.count(name) > 1}):
        raise UserError(f"The data.*_split keys put {few(twice)} in two splits.")
    return parts


def check_roles(
    names: list[str], parts: dict[str, list[str]], val_key: SplitKey, has: str, training: bool
) -> None:
    """Refuse if the parts that were given no role may be needed, and log those left unused."""
    unused = [name for name in names if not any(name in each for each in parts.values())]
    if "train" not in parts if training else not parts:
        folds = f" To train on all the other folds, pass data.train_split={EVERY}"
        raise UserError(
            f"{has}, and it is not plain which {'trains' if training else 'to score'}. {NAME_THEM}."
            f"{folds if 'val' in parts and without_role(unused) else ''}\n"
            f"If they are not splits, {AS_ONE}"
        )
    unknown = [name for name in unused if role_of(name) != "test"]
    if unknown and list(parts) == ["train"] and val_key is None:
        raise UserError(
            f"{has}, and none is named val. Choose data.val_split from: {few(unknown)}. Or pass "
            "data.val_split=false to validate on a share of the training split."
        )
    if training and unused:
        log.info(f"Not used: {few(unused)}. See data.val_split and data.test_split.")


def draw_holdout(names: Iterable[bytes], labels: Any, share: float) -> np.ndarray:
    """Return a mask of the samples to hold out: a share of each class, if `labels` are classes.

    The choice is seeded by the samples' names, not by the run's seed. So every run on the same data
    is scored on the same samples, and adding a few moves only a few. A class keeps at least one
    sample on each side, if it has two.
    """
    hashes = np.fromiter(map(zlib.crc32, names), np.uint32)
    if labels is None or labels.ndim > 1:
        labels = np.zeros(len(hashes), int)
    order = np.lexsort((plan.random_bits(hashes, "holdout"), labels))
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.unique(labels, return_counts=True)[1].cumsum()[:-1]):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held[members[:count]] = True
    return held


def holdout_by_name(
    source: Source, share: float, spell: Callable[[str], str] = composed
) -> np.ndarray:
    """Return the mask of a holdout, for a source that has `names`."""
    return draw_holdout(source.names.as_bytes(spell), source.labels, share)


def divide(source: Source, held: np.ndarray) -> dict[str, Any]:
    """Return the "train" and the "val" subsets of a source, where the mask `held` marks "val"."""
    if not held.any():
        raise UserError("The data has one sample, or group, per class: too few to hold any out.")
    log.info(
        f"The data has no validation split, so {held.mean():.0%} of it is held out "
        f"({held.sum():,} of {len(source):,} samples)."
    )
    return {"train": source.subset(~held), "val": source.subset(held)}
