"""The samples that feedline.Loader reads, for the one split that it is asked for."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources import Source, as_source
from feedline.data.sources.folder import by_class
from feedline.data.sources.folder_splits import split_folders
from feedline.data.sources.holdout import by_name, choose, divide
from feedline.data.sources.index import Files, Listing, composed, few, subfolders
from feedline.data.sources.split_paths import in_paths
from feedline.data.sources.splits import NO_KEYS, is_usual, role_of, suggested
from feedline.errors import UserError
from feedline.logs import log

USUAL_SHARE = 0.1


def open_source(data: Any, split: str, classes: list[str] | None, holdout: float | None) -> Source:
    """`data` is a folder, a source or a Dataset. `holdout` is None if the user gave none."""
    if isinstance(data, str | os.PathLike):
        return in_folder(Path(data).expanduser().absolute(), split, classes, holdout)
    if hasattr(data, "read") and hasattr(data, "name") and hasattr(data, "__len__"):
        data = as_source(data)
        if classes not in (None, data.classes):
            raise UserError("A source has its own classes. Leave `classes` out.")
        if not holdout:
            return data
        labels = data.labels
        seeds = (os.fsencode(os.path.basename(data.name(index))) for index in range(len(data)))
        held = choose(seeds, np.zeros(len(data)) if labels is None else labels, holdout)
        return divide(data, held)[split]
    from feedline.data.sources.from_torch import FromTorch, parts_in

    source, parts = FromTorch(data, classes), parts_in(data)
    if len(set(map(role_of, names := sorted(set(parts)))) - {None}) > 1:
        name, holdout = part_for(split, names, "This Dataset", holdout)
        source = source.subset(np.array(parts) == name)
    return divide(source, source.draw(holdout))[split] if holdout else source


def in_folder(root: Path, split: str, classes: list[str] | None, holdout: float | None) -> Files:
    """`root` may also be one split's own folder, as ImageFolder takes it."""
    if names := split_folders(root, NO_KEYS):
        name, share = part_for(split, names, root, holdout)
        files = indexed(root / name, split, classes)
    else:
        files = indexed(root, split, classes)
        parts = in_paths(files.names, NO_KEYS, files.classes)
        if len(names := sorted(set(parts))) > 1:
            name, share = part_for(split, names, root, holdout)
            files = files.subset(np.array(parts) == name)
        else:
            share = share_of_own(root, split, holdout)
    if share and holdout is None:
        log.warning(f"{root} has no val/, so {share:.0%} is held out. holdout=0 uses it all.")
    return divide(files, by_name(files, share))[split] if share else files


def part_for(
    split: str, names: list[str], where: object, holdout: float | None
) -> tuple[str, float]:
    """The part to read, and the share of it that is held out."""
    share = 0 if suggested("val", names) else holdout or 0
    if len(found := suggested("train" if share else split, names)) != 1:
        remedy = "" if found or split == "train" else ", or give both Loaders holdout=0.1"
        raise UserError(
            f'{where} has {len(found) or "no"} "{split}" split(s) among {few(names)}. Pass one of '
            f"those by itself{remedy}."
        )
    return found[0], share


def share_of_own(root: Path, split: str, holdout: float | None) -> float:
    """For a folder of classes. No two Loaders that leave `holdout` out may share a sample."""
    role, others = role_of(root.name), set(map(role_of, beside(root)))
    # A name such as blood_test is a split's only where another split lies beside it.
    if not is_usual(root.name) and (role is None or not others - {role, None}):
        role = None
    if role in ("val", "test") and (holdout is None or "train" in others):
        share, is_right = 0.0, split == "val"
    elif holdout or (holdout == 0 and role != "train"):
        return holdout
    elif role == "train":
        share = 0.0 if holdout == 0 or others & {"val", "test"} else USUAL_SHARE
        is_right = split == "train" or bool(share)
    elif split == "train":
        return USUAL_SHARE
    else:
        raise UserError(
            f'{root} has no val/, so split="val" could mean all of it, or a share. Pass holdout=0 '
            f"to score all of it. If you also train on it, give both Loaders holdout={USUAL_SHARE}."
        )
    if not is_right:
        remedy = f"Pass {root.parent}" if others - {None} else "Give it a holdout"
        raise UserError(f'{root} is not the "{split}" split. {remedy}, or set split.')
    return share


def beside(folder: Path) -> list[str]:
    try:
        return [name for name in subfolders(folder.parent) if name != folder.name]
    except OSError:  # a user may be allowed into a folder, and not to list the one above it
        return []


def indexed(folder: Path, split: str, classes: list[str] | None) -> Files:
    if classes is None and split == "val" and (train := suggested("train", beside(folder))):
        trained_on = set(map(composed, subfolders(folder.parent / train[0])))
        is_another_split = is_usual(folder.name) and role_of(folder.name) != "train"
        if is_another_split or trained_on >= set(map(composed, subfolders(folder))):
            classes = sorted(trained_on)  # the labels follow train/
    return by_class(folder, classes, Listing(EXTENSIONS), split == "train")
