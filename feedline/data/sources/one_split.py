"""Opens the one split that a feedline.Loader is asked for. See "The data" in docs/api.md.

splits.py says which part has which role, and which samples are held out, as it does for train.py.
"""

import copy
import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources import Source, as_source, splits
from feedline.data.sources.folder import by_class, split_folders
from feedline.data.sources.index import Listing, composed, few, subfolders
from feedline.data.sources.parts import in_paths
from feedline.data.sources.splits import NO_KEYS, is_usual, role_of, suggested
from feedline.errors import UserError

LIVE: "WeakValueDictionary[Claim, Source]" = WeakValueDictionary()  # a source ends with its loader


@dataclass(eq=False)
class Claim:
    """Which samples a loader takes: one side of a holdout from some data."""

    data: Any  # a folder's real path, a source or a Dataset
    split: str
    holdout: float  # with 0 it takes all of the data

    def conflicts_with(self, other: "Claim") -> bool:
        """Return whether one validates on a holdout, and the other trains without that holdout."""
        train, val = (self, other) if self.split == "train" else (other, self)
        are_paths = isinstance(self.data, Path) and isinstance(other.data, Path)
        same_data = self.data == other.data if are_paths else self.data is other.data
        return same_data and train.split != val.split and val.holdout not in (0, train.holdout)


def open_source(data: Any, split: str, classes: list[str] | None, holdout: float | None) -> Source:
    """Return a split of a folder, a source or a Dataset. `holdout` is None if none was given.

    It records a `Claim` in LIVE while the source lives, and refuses one that conflicts with those.
    """
    draw: Callable[[Source, float], np.ndarray]  # gives the mask of a holdout
    if isinstance(data, str | os.PathLike):
        source, share = open_folder(Path(data).expanduser().absolute(), split, classes, holdout)
        data, draw = Path(source.folder).resolve(), splits.holdout_by_name
    elif all(hasattr(data, name) for name in ("read", "name", "__len__")):
        if classes not in (None, data.classes):
            raise UserError("A source has its own classes. Leave `classes` out.")
        source = copy.copy(as_source(data))  # The user's own object may outlive the loader.
        share, draw = holdout or 0, holdout_by_base_name
    else:
        # A fork may delete this file.
        from feedline.data.sources.from_torch import FromTorch, holdout_by_row, parts_in

        source, parts = FromTorch(data, classes), parts_in(data)[1]
        share, draw = holdout or 0, holdout_by_row
        if len(set(map(role_of, set(parts))) - {None}) > 1:
            part, share = choose_part(parts, "This Dataset", split, holdout)
            source = source.subset(np.array(parts) == part)
    refuse_conflict(claim := Claim(data, split, share))
    if share:
        source = splits.divide(source, draw(source, share))[split]
    LIVE[claim] = source
    return source


def refuse_conflict(claim: Claim) -> None:
    """Refuse a loader whose holdout differs from that of a live one for the other split."""
    if any(map(claim.conflicts_with, list(LIVE))):
        gc.collect()  # A loader that was dropped may not have been freed yet.
    for other in filter(claim.conflicts_with, list(LIVE)):
        raise UserError(
            f'Another Loader takes split="{other.split}" of this data with holdout={other.holdout},'
            " so validation samples could be trained on. Give both the same holdout, or `del` it."
        )


def choose_part(
    parts: list[str], where: object, split: str, holdout: float | None
) -> tuple[str, float]:
    """Return the part to read, and the share of it to hold out: 0, if another part validates."""
    names = sorted(set(parts))
    share = 0 if suggested("val", names) else holdout or 0
    if len(found := suggested(role := "train" if share else split, names)) != 1:
        raise UserError(
            f'{where} has no "{role}" split, or several, among {few(names)}. Pass one of those by '
            'itself. If it has no "val", both Loaders may take holdout=0.1 from "train".'
        )
    return found[0], share


def open_folder(
    root: Path, split: str, classes: list[str] | None, holdout: float | None
) -> tuple[Source, float]:
    """Return the files that the split comes from, and the share of them to hold out."""
    if names := split_folders(root, NO_KEYS):
        part, share = choose_part(names, root, split, holdout)
        return index_classes(root / part, split, classes), share
    files = index_classes(root, split, classes)
    if len(set(parts := in_paths(files.names, NO_KEYS, files.classes))) > 1:
        part, share = choose_part(parts, root, split, holdout)
        return files.subset(np.array(parts) == part), share
    # A name such as blood_test is a split's only where another split lies beside it.
    role, others = role_of(root.name), set(map(role_of, siblings(root))) - {None}
    is_for_scoring = role in ("val", "test") and (is_usual(root.name) or others - {role})
    if is_for_scoring and (holdout is None or "train" in others):
        if split == "train":
            raise UserError(f'{root} is not the "train" split. Pass that, or set split="val".')
        return files, 0
    if split == "val" and holdout is None:
        raise UserError(
            f"{root} has no val/. Pass the folder that has one, or holdout=0 to score all of this. "
            "If you also train on it, give both Loaders holdout=0.1."
        )
    return files, holdout or 0


def index_classes(folder: Path, split: str, classes: list[str] | None) -> Source:
    """Index a folder of classes. To be scored, it takes the labels of a train/ beside it."""
    if classes is None and split == "val" and (train := suggested("train", siblings(folder))):
        trained_on = set(map(composed, subfolders(folder.parent / train[0])))
        is_another_split = is_usual(folder.name) and role_of(folder.name) != "train"
        if is_another_split or trained_on >= set(map(composed, subfolders(folder))):
            classes = sorted(trained_on)
    return by_class(folder, classes, Listing(EXTENSIONS), split == "train")


def siblings(folder: Path) -> list[str]:
    """Return the names of the other folders in the one above, if the user may list that."""
    names = subfolders(folder.parent) if os.access(folder.parent, os.R_OK) else []
    return [name for name in names if name != folder.name]


def holdout_by_base_name(source: Source, share: float) -> np.ndarray:
    """Return the mask of a holdout, seeded by the last piece of each sample's name."""
    names = (os.fsencode(os.path.basename(source.name(index))) for index in range(len(source)))
    return splits.draw_holdout(names, source.labels, share)
