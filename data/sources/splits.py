"""Decides, for every source, what trains, what validates and what is kept for the test.

A source finds the names of its data's parts: its folders or, with split_names.py, the words in its
paths or in a column. `decide` gives each part its role. See docs/splits.md.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from feedline.data.sources.index import few, subfolders
from feedline.errors import UserError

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

Key = str | int | list[str | int] | Literal[False] | None
Choice = tuple[Key, Key, Key]  # data.train_split, data.val_split and data.test_split


class NoLabels(UserError):
    """A part has no targets, as a competition's test split has none."""


class Splits(dict[str, Any]):
    """The sources, by split. `parts` has the names that each role takes, if the data has any.

    The test split has no source here, so that nothing in a run can read it. It is opened when the
    run has finished, as mode=eval would open it.
    """

    def __init__(self, parts: dict[str, list[str]], training: bool) -> None:
        self.parts, self.training = parts, training
        self.scored = next((role for role in ("val", "test", "train") if role in parts), None)

    @property
    def wanted(self) -> dict[str, list[str]]:
        """The parts to open for each source. Training with no "val" needs a holdout."""
        if self.training:
            return {role: self.parts[role] for role in ("train", "val") if role in self.parts}
        return {"val": self.parts[self.scored]} if self.scored else {}


def as_list(key: Key) -> list[str]:
    """The names, or the patterns, that a key gives."""
    given = key if isinstance(key, list) else [key]
    return [str(name) for name in given if name not in (None, WHOLE, EVERY) and name is not False]


def role_of(name: str) -> str | None:
    """The role that a name such as Training, seg_train, val2017 or PublicTest suggests."""
    for piece in reversed(re.split(r"[-./]", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())):
        words = (FILLERS.sub("", word) for word in re.split(r"[\W_]", piece))
        if roles := {ROLES[word] for word in words if word in ROLES}:
            return roles.pop() if len(roles) == 1 else None  # train_val is neither
    return None


def is_usual(name: str) -> bool:
    """Whether it says no more than its role, as test_set does and test_tube does not."""
    return any(FILLERS.sub("", name.lower()) in words for words in USUAL.values())


def suggested(role: str, names: Iterable[str]) -> list[str]:
    """Those of the names that suggest the role. val comes before val2, and that before id_val."""
    found = [name for name in names if role_of(name) == role]
    return [n for n in found if n.lower() in USUAL[role]] or [*filter(is_usual, found)] or found


def split_folders(root: Path, choice: Choice) -> list[str]:
    """The folders in `root`, if they are splits. Classes may be named train, or valid, too."""
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")
    names = [] if choice[0] == WHOLE and not as_list(choice[1]) else subfolders(root)
    if len({role_of(name) for name in names if is_usual(name)}) > 1:
        return names
    from feedline.data.sources.split_names import are_splits

    return names if are_splits(root, names, choice) else []


def decide(found: Iterable[str], where: object, training: bool, choice: Choice) -> Splits:
    """`found` has the parts' names. It is empty for data that states no split."""
    if not training and as_list(choice[1]):
        choice = None, choice[1], None  # the others cannot matter
    keys = dict(zip(USUAL, choice))
    names = [] if keys["train"] == WHOLE else sorted(set(found))
    if names == ["train", "val"] and choice == (None, None, None):
        return Splits({"train": ["train"], "val": ["val"]}, training)
    from feedline.data.sources.split_keys import check_roles, named_parts

    has = f"{where} has the parts {few(names, 12)}" if names else f"{where} states no split"
    parts = named_parts(names, keys, has)
    free = [name for name in names if not any(name in each for each in parts.values())]
    for role in "val", "test", "train":
        if keys[role] == EVERY and (likely := [name for name in free if role_of(name) == role]):
            parts[role] = likely
        elif keys[role] is None and (likely := suggested(role, free)):
            is_needed = role != "test" if training else not parts
            if len(likely) == 1:
                parts[role] = likely
            elif is_needed:
                raise UserError(f"{has}. Choose data.{role}_split from: {few(likely)}, or {EVERY}.")
    if names:
        check_roles(names, parts, keys["val"], has, training)
    return Splits(parts, training)
