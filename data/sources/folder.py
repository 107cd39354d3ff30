"""The ImageNet layout: ROOT/train/CLASS/*.jpg and ROOT/val/CLASS/*.jpg."""

import os
import zlib
from pathlib import Path
from unicodedata import normalize

import numpy as np

from feedline.data import plan
from feedline.data.images.decode import EXTENSIONS
from feedline.data.sources.flat import by_list
from feedline.data.sources.index import Files, Names, is_clutter, subfolders, walk
from feedline.data.sources.layout import SPLIT_NAMES, few, find_splits, split_folders
from feedline.errors import UserError
from feedline.logs import log

ALL_SPLIT_NAMES = *SPLIT_NAMES["train"], *SPLIT_NAMES["val"], "test"


def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    holdout: float = 0.1,
    val_labels: str | None = None,
) -> dict[str, Files]:
    folders = find_splits(root, training, optional=not val_labels)
    if not folders:
        sources = hold_out(by_class(root, classes, EXTENSIONS, training), holdout)
        return sources if training else {"val": sources["val"]}
    sources = {}
    for split, folder in folders.items():
        if split == "val" and val_labels:
            sources[split] = by_list(folder, Path(val_labels), classes)
        else:
            sources[split] = by_class(folder, classes, EXTENSIONS, split == "train")
        classes = sources[split].classes  # val/ follows the labels of train/
    return sources


def one_split(root: Path, split: str, classes: list[str] | None, holdout: float) -> Files:
    """For feedline.Loader. `root` may also be one split's own folder, as ImageFolder takes it."""
    folders = split_folders(root)
    beside = split_folders(root.parent) if root.name.lower() in ALL_SPLIT_NAMES else {}
    if not folders and split == "val" and root.name.lower() in (*SPLIT_NAMES["val"], "test"):
        folders = beside | {"val": root}
    elif not folders and len(beside) == 2 and root in beside.values():
        if root != beside[split]:
            raise UserError(f'{root} is not the "{split}" split. Pass {root.parent}, or set split.')
        folders = beside
    elif not folders:
        files = by_class(root, classes, EXTENSIONS, training=True)
        if holdout:
            log.warning(f"{root} has no val/, so {holdout:.0%} is held out. holdout=0 uses it all.")
        return hold_out(files, holdout)[split] if holdout else files
    if split not in folders:
        raise UserError(f"{root} has no {split}/ folder. It has {few(subfolders(root))}.")
    if classes is None and "train" in folders:  # the labels follow train/
        classes = sorted({normalize("NFC", name) for name in subfolders(folders["train"])})
    return by_class(folders[split], classes, EXTENSIONS, split == "train")


def by_class(
    folder: Path, classes: list[str] | None, extensions: tuple[str, ...], training: bool
) -> Files:
    """Index a folder that has a subfolder for each class."""
    # macOS stores an accented letter as two characters, and editors type it as one.
    found = {name: normalize("NFC", name) for name in subfolders(folder)}
    list_hint = "" if training else " Or list their classes in data.val_labels=FILE."
    if not found:
        raise UserError(
            f"{folder} has no class folders. Put each file in {folder}/CLASS/.{list_hint}"
        )
    classes = classes or sorted(set(found.values()))
    labels = {name: label for label, name in enumerate(classes)}
    unknown = [name for name in found if found[name] not in labels]
    wrapper = folder / next(iter(found))
    if len(found) == 1 and (unknown or (len(classes) == 1 and only_folders(wrapper, extensions))):
        raise UserError(
            f"{folder} holds only {wrapper.name}/, which is not a class. Move the files out of "
            f"{wrapper}, into {folder}/CLASS/.{list_hint}"
        )
    if unknown:
        raise UserError(
            f"{folder} has folders that are not among the {len(classes)} classes: {few(unknown)}. "
            "Rename or remove them, or add them to train/ and to any data.classes file."
        )

    names, counts = Names(), []
    for name in found:
        before = len(names)
        names.extend(walk(folder / name, extensions, f"{name}/"))
        counts.append(len(names) - before)
        if training and not counts[-1]:
            raise UserError(
                f"{folder / name} has no {', '.join(extensions)} files. Add some, or remove it."
            )
    if not len(names):
        raise UserError(f"{folder} has no {', '.join(extensions)} files in its class folders.")
    if training and (absent := sorted(set(classes) - set(found.values()))):
        log.info(f"{len(absent)} listed classes have no folder in {folder}: {few(absent)}.")
    if loose := loose_in(folder, extensions):
        log.info(f"{len(loose)} file(s) in {folder} are in no class, and left out: {few(loose)}.")
    per_folder = np.array([labels[name] for name in found.values()], np.int32)
    return Files(str(folder), names, per_folder.repeat(counts), classes)


def only_folders(folder: Path, extensions: tuple[str, ...]) -> bool:
    return bool(subfolders(folder)) and not loose_in(folder, extensions)


def loose_in(folder: Path, extensions: tuple[str, ...]) -> list[str]:
    """The samples directly in `folder`, outside its subfolders."""
    names = (name for name in os.listdir(folder) if name.lower().endswith(extensions))
    return sorted(name for name in names if not is_clutter(name) and (folder / name).is_file())


def hold_out(files: Files, share: float) -> dict[str, Files]:
    """Set a share of each class aside for validation.

    The choice is seeded by the files' names, not by the run's seed: every run on this folder is
    scored on the same files, and adding a few files moves only a few.
    """
    if not 0 < share < 1:
        raise UserError(f"data.holdout must be between 0 and 1, not {share}.")
    hashes = (zlib.crc32(os.fsencode(files.names[index])) for index in range(len(files)))
    draws = plan.random_bits(np.fromiter(hashes, np.uint32), "holdout")
    order = np.lexsort((draws, files.labels))
    held = np.zeros(len(files), bool)
    for members in np.split(order, np.bincount(files.labels).cumsum()[:-1]):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held[members[:count]] = True
    if not held.any():
        raise UserError(f"{files.folder} has one file per class: too few to hold any out.")
    log.info(
        f"{files.folder} has no train/ and val/: {share:.0%} of each class is held out for "
        f"validation ({held.sum():,} of {len(files):,} files)."
    )
    return {"train": files.subset(~held), "val": files.subset(held)}
