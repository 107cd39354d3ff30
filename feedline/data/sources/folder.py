"""data=folder: a folder for each class, as in ROOT/train/CLASS/*.jpg and ROOT/val/CLASS/*.jpg.

`open_root` also finds the splits of the other sources whose samples are files in folders.
"""

import fnmatch
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from feedline import keys
from feedline.data.images.formats import COMMON, EXTENSIONS
from feedline.data.sources import SplitKey
from feedline.data.sources.index import (
    Files,
    Listing,
    Names,
    composed,
    few,
    no_files_error,
    read_file,
    require_folder,
    subfolders,
)
from feedline.data.sources.parts import in_paths
from feedline.data.sources.splits import (
    AS_ONE,
    WHOLE,
    Choice,
    NoLabels,
    Splits,
    as_list,
    decide,
    decide_rows,
    divide,
    holdout_by_name,
    is_usual,
    role_of,
    suggested,
)
from feedline.errors import UserError
from feedline.logs import log


class Images(Files):
    """A source of image files with no targets, for a task that learns without labels."""

    def read(self, index: int) -> dict[str, bytes]:  # type: ignore[override]
        return {"image": read_file(self.name(index))}


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    holdout: keys.Holdout = 0.1,
    val_labels: keys.Text | None = None,
    listing: Literal[1, 2] = 2,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
    encoding: keys.Text | None = None,
) -> Splits:
    """Return the sources of image files under `root`, by split.

    `listing=1` finds files as the first release did, so that its runs keep their samples.
    """
    finder = Listing(COMMON, spell=str) if listing == 1 else Listing(EXTENSIONS)
    if listing == 1 and training and "train" not in map(str.lower, os.listdir(root)):
        train_split = WHOLE
    choice = train_split, val_split, test_split

    def index(folder: Path, split: str, classes: list[str] | None) -> Files:
        if split == "val" and val_labels:
            from feedline.data.sources.flat import by_list  # it needs pyarrow

            return by_list(folder, Path(val_labels), classes, finder, encoding)
        if training and classes == []:  # as train/ has none
            return without_labels(folder, finder)
        return by_class(folder, classes, finder, split == "train")

    if val_labels and training and not split_folders(root, choice):
        raise UserError(f"data.val_labels is for a val/ beside a train/, and {root} has neither.")
    return open_root(root, classes, training, choice, holdout, index, finder.spell)


def open_root(
    root: Path,
    classes: list[str] | None,
    training: bool,
    choice: Choice,
    share: float,
    index: Callable[[Path, str, list[str] | None], Any],
    spell: Callable[[str], str] = composed,
) -> Splits:
    """Return the splits of a root whose folders are either splits or classes.

    `index(folder, split, classes)` returns the source of one folder. `share` is held out if no part
    validates.
    """
    if not (names := split_folders(root, choice)):
        files = index(root, "train" if training else "val", classes)
        parts = in_paths(files.names, choice, files.classes)  # as in cat/test/0.jpg
        if training and not parts and choice[0] != WHOLE:
            refuse_hidden_split(root)
        splits = decide_rows(parts, root, training, choice)
        splits.fill(files, splits.of_rows(parts, len(files)))
        if "val" not in splits:
            splits.update(divide(splits["train"], holdout_by_name(splits["train"], share, spell)))
        return splits

    splits = decide(names, root, training, choice)
    for role, folders in splits.wanted.items():
        sources = []
        for name in folders:
            sources.append(index(root / name, role, classes))
            classes = sources[0].classes  # The others follow the labels of train/.
        splits[role] = joined(root, sources) if sources[1:] else sources[0]
    if "val" not in splits:
        splits.update(divide(splits["train"], holdout_by_name(splits["train"], share)))
        splits["val"] = joined(root, [splits["val"]])  # A checkpoint lists files named from root.
    return splits


def split_folders(root: Path, choice: Choice) -> list[str]:
    """Return the folders in `root` if they are splits, or [] if they are classes.

    The names alone may not tell, since a class can be named train, or valid, too.
    """
    require_folder(root)
    names = [] if choice[0] == WHOLE and not as_list(choice[1]) else subfolders(root)
    is_named = any(fnmatch.filter(names, pattern) for key in choice for pattern in as_list(key))
    usual = {role_of(name) for name in names if is_usual(name)}
    are_plain = len(usual) > 1 or len(usual) == len(names)
    return names if is_named or are_plain or hold_class_folders(root, names) else []


def hold_class_folders(root: Path, names: list[str]) -> bool:
    """Return whether the named folders hold class folders, as splits do."""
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
    """Refuse to train on class folders that seem to be a test split, or splits with odd names."""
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
    """Return the sources of several folders as one, whose files are named from `root`."""
    names = Names()
    for source in sources:
        prefix = f"{source.folder}/".removeprefix(f"{root}/")
        names.extend(prefix + name for name in source.names)
    labels = None if sources[0].labels is None else np.concatenate([s.labels for s in sources])
    return replace(sources[0], folder=str(root), names=names, labels=labels)


def by_class(folder: Path, classes: list[str] | None, finder: Listing, training: bool) -> Files:
    """Index a folder that has a subfolder for each class."""
    found = {name: composed(name) for name in sorted(subfolders(folder), key=finder.spell)}
    if not found and not classes:
        return without_labels(folder, finder)
    if not classes:
        refuse_false_classes(folder, list(found))
    names, counts = Names(), []
    for in_class in finder.walk_each(folder, found):
        names.extend(in_class)
        counts.append(len(in_class))
    if loose := finder.scan(folder)[0]:
        log.info(f"{len(loose)} file(s) in {folder} are in no class, and left out: {few(loose)}.")
    elif not names:
        raise no_files_error(folder, finder.extensions)
    refuse_unlabelled(folder, list(compress(found, counts)), names, classes or [], training)
    if training and not all(counts):
        raise no_files_error(folder / list(found)[counts.index(0)], finder.extensions)
    finder.report(folder)

    classes = classes or sorted(set(found.values()))
    if unknown := sorted(set(found.values()) - set(classes)):
        raise UserError(
            f"{folder} has folders that are not among the {len(classes)} classes: {few(unknown)}. "
            "Rename or remove them, or add them to train/ and to any data.classes file."
        )
    labels = {name: label for label, name in enumerate(classes)}
    per_folder = np.array([labels[name] for name in found.values()], np.int32)
    return Files(str(folder), names, per_folder.repeat(counts), classes)


def without_labels(folder: Path, finder: Listing) -> Images:
    """Index all the files under a folder, at any depth, with no targets."""
    if not (names := Names(finder.walk(folder))):
        raise no_files_error(folder, finder.extensions)
    finder.report(folder)
    return Images(str(folder), names, None, [])


def refuse_unlabelled(
    folder: Path, filled: list[str], names: Names, classes: list[str], training: bool
) -> None:
    """Refuse files that lie loose, or in one wrapper folder. `filled` has the folders with any."""
    advice = f"Put each file in {folder}/CLASS/."
    advice += "" if training else " Or list their classes in data.val_labels=FILE."
    if not filled:
        raise NoLabels(f"{folder} has no class folders that hold files. {advice}")
    if len(filled) == 1:
        only = folder / filled[0]
        is_unknown = classes and composed(only.name) not in classes
        if is_unknown or (len(classes) < 2 and all(name.count("/") > 1 for name in names)):
            raise NoLabels(f"{folder} holds only {only.name}/. Try data.root={only}\n{advice}")


def refuse_false_classes(folder: Path, names: list[str]) -> None:
    """Refuse subfolders that are plainly no classes: images/ with masks/, or train/test/."""
    advice = "If those are classes, list them in data.classes=FILE."
    if names == ["images", "masks"]:
        raise UserError(f"{folder} holds images/ and masks/. Use experiment=segmentation. {advice}")
    for name in (name for name in names if is_usual(name) and role_of(name) != "train"):
        if inside := sorted(set(subfolders(folder / name)) & set(names) - {name}):
            raise UserError(
                f"{folder / name} holds the classes {few(inside)}, as a split does. Move it beside "
                f"{folder.name}/. {advice}"
            )
