"""Decides, for every source, what trains, what validates and what is kept for the test.

A source finds the names of its data's parts: its folders or, with split_names.py, the words in its
paths or in a column. `decide` gives each part its role. See docs/splits.md.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal

from feedline.data.sources.index import few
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

Key = str | int | list[str | int] | Literal[False] | None
Choice = tuple[Key, Key, Key]  # data.train_split, data.val_split and data.test_split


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
            return {role: names for role, names in self.parts.items() if role != "test"}
        return {"val": self.parts[self.scored]} if self.scored else {}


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


def decide(found: Iterable[str], where: object, training: bool, choice: Choice) -> Splits:
    """`found` has the parts' names. It is empty for data that states no split."""
    keys = dict(zip(USUAL, choice))
    names = [] if keys["train"] == WHOLE else sorted(set(found))
    has = f"{where} has the parts {few(names, 12)}" if names else f"{where} states no split"
    parts: dict[str, list[str]] = {}
    for role, key in keys.items():
        if key is None or key is False or key == WHOLE:
            continue
        for each in map(str, key if isinstance(key, list) else [key]):
            matches = [name for name in names if name == each or fnmatchcase(name, each)]
            matches = matches or (suggested(each, names) if each in USUAL else [])
            if len(matches) != 1 and "*" not in each:
                raise UserError(f"data.{role}_split={each} must name one part, but {has}.")
            parts[role] = sorted({*parts.get(role, []), *matches})
        if not parts.get(role):
            raise UserError(f"data.{role}_split={key} names no part: {has}.")
    taken = [name for each in parts.values() for name in each]
    if training and (twice := sorted({name for name in taken if taken.count(name) > 1})):
        raise UserError(f"The data.*_split keys put {few(twice)} in two splits.")

    for role in ("val", "test", "train"):
        if keys[role] is None or (keys[role] is False and not training):
            likely = suggested(role, [name for name in names if name not in taken])
            if len(likely) == 1:
                parts[role] = likely
            elif likely and (role != "test" if training else not parts):
                raise UserError(f"{has}. Choose data.{role}_split from: {few(likely)}.")
    unused = [name for name in names if not any(name in each for each in parts.values())]
    if names and ("train" not in parts if training else not parts):
        raise UserError(
            f"{has}, and it is not plain which {'trains' if training else 'to score'}. Name them "
            "with data.train_split, data.val_split and data.test_split.\n"
            f"If they are not splits, pass data.train_split={WHOLE} to take the data as one."
        )
    unknown = [name for name in unused if role_of(name) != "test"]
    if training and unknown and list(parts) == ["train"] and keys["val"] is None:
        raise UserError(
            f"{has}, and none is named val. Choose data.val_split from: {few(unknown)}. Or pass "
            "data.val_split=false to validate on a share of the training split."
        )
    if training and unused:
        log.info(f"Not used, in {where}: {few(unused)}. See data.val_split and data.test_split.")
    return Splits(parts, training)
