"""The splits of a root that holds folders: of splits, or of classes."""

import fnmatch
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.sources.folder_faults import require_folder
from feedline.data.sources.holdout import by_name, divide, fill
from feedline.data.sources.index import Names, composed, few, subfolders
from feedline.data.sources.split_paths import in_paths
from feedline.data.sources.splits import (
    AS_ONE,
    WHOLE,
    Choice,
    Splits,
    as_list,
    decide,
    decide_rows,
    is_usual,
    role_of,
    suggested,
)
from feedline.errors import UserError


def open_root(
    root: Path,
    classes: list[str] | None,
    training: bool,
    choice: Choice,
    share: float,
    index: Callable[[Path, str, list[str] | None], Any],
    spell: Callable[[str], str] = composed,
) -> Splits:
    """`index(folder, split, classes)` gives the source of one folder."""
    if not (names := split_folders(root, choice)):
        files = index(root, "train" if training else "val", classes)
        parts = in_paths(files.names, choice, files.classes)  # as in cat/test/0.jpg
        if training and not parts and choice[0] != WHOLE:
            refuse_hidden_split(root)
        splits = decide_rows(parts, root, training, choice)
        split = splits.of_rows(parts, len(files))
        used = files if (split != "").all() else files.subset(split != "")
        return fill(splits, used, split[split != ""] == "val", lambda: by_name(used, share, spell))

    splits = decide(names, root, training, choice)
    for role, folders in splits.wanted.items():
        sources = []
        for name in folders:
            sources.append(index(root / name, role, classes))
            classes = sources[0].classes  # The others follow the labels of train/.
        splits[role] = joined(root, sources) if sources[1:] else sources[0]
    if "val" not in splits:
        splits.update(divide(splits["train"], by_name(splits["train"], share)))
        splits["val"] = joined(root, [splits["val"]])  # A checkpoint lists files named from root.
    return splits


def split_folders(root: Path, choice: Choice) -> list[str]:
    """The folders in `root`, if they are splits. Classes may be named train, or valid, too."""
    require_folder(root)
    names = [] if choice[0] == WHOLE and not as_list(choice[1]) else subfolders(root)
    is_named = any(fnmatch.filter(names, pattern) for key in choice for pattern in as_list(key))
    usual = {role_of(name) for name in names if is_usual(name)}
    are_plain = len(usual) > 1 or len(usual) == len(names)
    return names if is_named or are_plain or hold_classes(root, names) else []


def hold_classes(root: Path, names: list[str]) -> bool:
    """For folders whose names alone do not tell. A split holds class folders, as others do."""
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


def refuse_hidden_split(root: Path) -> None:
    is_test = is_usual(root.name) and role_of(root.name) == "test"
    if is_test and suggested("train", subfolders(root.parent)):
        raise UserError(f"{root} is a test split. Train on data.root={root.parent}, or {AS_ONE}")
    if 1 < len(names := subfolders(root)) < 5:
        shared = sorted(set.intersection(*(set(subfolders(root / name)) for name in names)))
        if len(shared) > 1:
            raise UserError(
                f"In {root}, {few(names)} each hold {few(shared)}. If those are the classes, name "
                f"the splits, as in data.train_split={names[0]} data.val_split={names[1]}.\n"
                f"If {few(names)} are the classes, {AS_ONE}"
            )


def joined(root: Path, sources: list[Any]) -> Any:
    """As one source, whose files are named from `root`."""
    names = Names()
    for source in sources:
        prefix = f"{source.folder}/".removeprefix(f"{root}/")
        names.extend(prefix + name for name in source.names)
    labels = None if sources[0].labels is None else np.concatenate([s.labels for s in sources])
    return replace(sources[0], folder=str(root), names=names, labels=labels)
