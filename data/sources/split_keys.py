"""For splits.py: the parts that the user's keys name, and what to ask where names do not tell."""

from fnmatch import fnmatchcase

from feedline.data.sources.index import few
from feedline.data.sources.splits import USUAL, WHOLE, Key, as_list, role_of, suggested
from feedline.errors import UserError
from feedline.logs import log


def named_parts(names: list[str], keys: dict[str, Key], has: str) -> dict[str, list[str]]:
    """By role. A role's own name also finds a part that suggests it, as test finds Testing."""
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
    names: list[str], parts: dict[str, list[str]], val_key: Key, has: str, training: bool
) -> None:
    """Refuse if the parts that were given no role may be the ones that are needed."""
    if "train" not in parts if training else not parts:
        raise UserError(
            f"{has}, and it is not plain which {'trains' if training else 'to score'}. Name them "
            "with data.train_split, data.val_split and data.test_split.\n"
            f"If they are not splits, pass data.train_split={WHOLE} to take the data as one."
        )
    unused = [name for name in names if not any(name in each for each in parts.values())]
    unknown = [name for name in unused if role_of(name) != "test"]
    if unknown and list(parts) == ["train"] and val_key is None:
        raise UserError(
            f"{has}, and none is named val. Choose data.val_split from: {few(unknown)}. Or pass "
            "data.val_split=false to validate on a share of the training split."
        )
    if training and unused:
        log.info(f"Not used: {few(unused)}. See data.val_split and data.test_split.")
    if training and "test" in parts:
        log.info(f"The split {few(parts['test'])} is left alone until the run has finished.")
