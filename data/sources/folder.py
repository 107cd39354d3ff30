"""The ImageNet layout: ROOT/train/CLASS/*.jpg and ROOT/val/CLASS/*.jpg."""

import os
from pathlib import Path
from typing import Literal

import numpy as np

from feedline import keys
from feedline.data.images.formats import COMMON, EXTENSIONS
from feedline.data.sources.index import Files, Listing, Names, composed, is_clutter, subfolders
from feedline.data.sources.layout import few, find_splits
from feedline.errors import UserError
from feedline.logs import log


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    holdout: keys.Holdout = 0.1,
    val_labels: keys.Text | None = None,
    listing: Literal[1, 2] = 2,
) -> dict[str, Files]:
    """`listing=1` finds files as the first release did, so that its runs keep their samples."""
    finder = Listing(COMMON, spell=str) if listing == 1 else Listing(EXTENSIONS)
    folders = find_splits(root, training, optional=not val_labels)
    if listing == 1 and not any(path.name.lower() == "train" for path in root.iterdir()):
        folders = {} if training else folders
    if not folders:
        from feedline.data.sources.holdout import hold_out

        files = by_class(root, classes, finder, training)
        return hold_out(files, holdout, finder.spell) if training else {"val": files}
    sources = {}
    for split, folder in folders.items():
        if split == "val" and val_labels:
            from feedline.data.sources.flat import by_list  # here: it needs pyarrow

            sources[split] = by_list(folder, Path(val_labels), classes, finder)
        else:
            sources[split] = by_class(folder, classes, finder, split == "train")
        classes = sources[split].classes  # val/ follows the labels of train/
    return sources


def by_class(folder: Path, classes: list[str] | None, finder: Listing, training: bool) -> Files:
    """Index a folder that has a subfolder for each class."""
    found = {name: composed(name) for name in sorted(subfolders(folder), key=finder.spell)}
    classes = classes or sorted(set(found.values()))
    check_classes(folder, found, classes, finder, training)
    names, counts = Names(), []
    for name in found:
        before = len(names)
        names.extend(finder.walk(folder / name, f"{name}/"))
        counts.append(len(names) - before)
    filled = [name for name, count in zip(found, counts) if count]
    if not filled or (training and len(filled) < len(found)):
        empty = next(name for name in found if name not in filled)
        deeper = len(filled) == 1 and only_folders(folder / filled[0], finder)
        fix = f"Try data.root={folder / filled[0]}" if deeper else "Add some, or remove it."
        raise UserError(f"{folder / empty} has no {finder.kinds} files. {fix}")

    finder.report(folder)
    if training and (absent := sorted(set(classes) - set(found.values()))):
        log.info(f"{len(absent)} listed classes have no folder in {folder}: {few(absent)}.")
    if loose := loose_in(folder, finder):
        log.info(f"{len(loose)} file(s) in {folder} are in no class, and left out: {few(loose)}.")
    labels = {name: label for label, name in enumerate(classes)}
    per_folder = np.array([labels[name] for name in found.values()], np.int32)
    return Files(str(folder), names, per_folder.repeat(counts), classes)


def check_classes(
    folder: Path, found: dict[str, str], classes: list[str], finder: Listing, training: bool
) -> None:
    """Whether the subfolders that were `found` can really be the classes."""
    list_hint = "" if training else " Or list their classes in data.val_labels=FILE."
    if not found:
        raise UserError(
            f"{folder} has no class folders. Put each file in {folder}/CLASS/.{list_hint}"
        )
    unknown, first = sorted(set(found.values()) - set(classes)), folder / next(iter(found))
    if len(found) == 1 and (unknown or (len(classes) == 1 and only_folders(first, finder))):
        raise UserError(
            f"{folder} holds only {first.name}/, which is not a class. Try data.root={first}, or "
            f"move the files into {folder}/CLASS/.{list_hint}"
        )
    if unknown:
        raise UserError(
            f"{folder} has folders that are not among the {len(classes)} classes: {few(unknown)}. "
            "Rename or remove them, or add them to train/ and to any data.classes file."
        )
    if training and 1 < len(found) < 5 and all(only_folders(folder / n, finder) for n in found):
        shared = set.intersection(*(set(subfolders(folder / name)) for name in found))
        if len(shared) > 1:
            log.warning(
                f"{few(list(found))} are taken as the classes, but each holds {few(sorted(shared))}"
                ". If those are the classes, rename the folders above them to train and val."
            )


def only_folders(folder: Path, finder: Listing) -> bool:
    return bool(subfolders(folder)) and not loose_in(folder, finder)


def loose_in(folder: Path, finder: Listing) -> list[str]:
    """The samples directly in `folder`, outside its subfolders."""
    names = (name for name in os.listdir(folder) if name.lower().endswith(finder.extensions))
    return sorted(name for name in names if not is_clutter(name) and (folder / name).is_file())
