"""The ImageNet layout: ROOT/train/CLASS/*.jpg and ROOT/val/CLASS/*.jpg."""

import os
from pathlib import Path
from typing import Literal

import numpy as np

from feedline import keys
from feedline.data.images.formats import COMMON, EXTENSIONS
from feedline.data.sources import SplitKey
from feedline.data.sources.index import Files, Listing, Names, composed, few, loose_in, subfolders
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
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
    encoding: keys.Text | None = None,
) -> dict[str, Files]:
    """`listing=1` finds files as the first release did, so that its runs keep their samples."""
    finder = Listing(COMMON, spell=str) if listing == 1 else Listing(EXTENSIONS)
    if listing == 1 and training and "train" not in map(str.lower, os.listdir(root)):
        train_split = "."
    choice = train_split, val_split, test_split

    def index(folder: Path, split: str, classes: list[str] | None) -> Files:
        if split == "val" and val_labels:
            from feedline.data.sources.flat import by_list  # here: it needs pyarrow

            return by_list(folder, Path(val_labels), classes, finder, encoding)
        if training and classes == []:  # as train/ has none
            if subfolders(folder):
                log.info(f"Training has no labels, so those in {folder} serve only mode=eval.")
            return unlabelled(folder, finder)
        return by_class(folder, classes, finder, split == "train")

    is_plain = root.is_dir() and subfolders(root) == ["train", "val"]
    if training and is_plain and choice == (None, None, None):
        train = index(root / "train", "train", classes)
        return {"train": train, "val": index(root / "val", "val", train.classes)}
    from feedline.data.sources.folder_splits import open_root, split_folders

    if val_labels and training and not split_folders(root, choice):
        raise UserError(f"data.val_labels is for a val/ beside a train/, and {root} has neither.")
    return open_root(root, classes, training, choice, holdout, index, finder.spell)


def by_class(folder: Path, classes: list[str] | None, finder: Listing, training: bool) -> Files:
    """Index a folder that has a subfolder for each class."""
    found = {name: composed(name) for name in sorted(subfolders(folder), key=finder.spell)}
    if not found and not classes:
        return unlabelled(folder, finder)
    if training and not classes and any(n.lower().startswith(("val", "test")) for n in found):
        from feedline.data.sources.folder_faults import refuse_split_among_classes

        refuse_split_among_classes(folder, list(found))
    if not classes and list(found) == ["images", "masks"]:
        raise UserError(
            f"{folder} holds images/ and masks/. Use experiment=segmentation or, if those are "
            "classes, list them in data.classes."
        )
    classes = classes or sorted(set(found.values()))
    if len(found) < 2 or not set(found.values()) <= set(classes):
        from feedline.data.sources.folder_faults import check_classes

        check_classes(folder, found, classes, finder, training)
    names, counts = Names(), []
    for in_class in finder.walk_each(folder, found):
        names.extend(in_class)
        counts.append(len(in_class))
    if not (all(counts) if training else any(counts)):
        from feedline.data.sources.folder_faults import empty_class

        raise empty_class(folder, dict(zip(found, counts)), finder)

    finder.report(folder)
    if training and (absent := sorted(set(classes) - set(found.values()))):
        log.info(f"{len(absent)} listed classes have no folder in {folder}: {few(absent)}.")
    if loose := loose_in(folder, finder):
        log.info(f"{len(loose)} file(s) in {folder} are in no class, and left out: {few(loose)}.")
    labels = {name: label for label, name in enumerate(classes)}
    per_folder = np.array([labels[name] for name in found.values()], np.int32)
    return Files(str(folder), names, per_folder.repeat(counts), classes)


def unlabelled(folder: Path, finder: Listing) -> Files:
    from feedline.data.sources.unlabelled import for_training

    return for_training(folder, finder)
