"""Sets a share of each class aside for validation, where the data has no split for that.

The choice is seeded by the samples' names, not by the run's seed. So every run on the same data is
scored on the same samples, and adding a few moves only a few.
"""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data import plan
from feedline.data.sources.index import Names, composed, few, subfolders
from feedline.data.sources.split_names import by_row, in_paths
from feedline.data.sources.splits import WHOLE, Choice, Splits, is_usual, role_of, suggested
from feedline.errors import UserError
from feedline.logs import log


def choose(names: Iterable[bytes], labels: np.ndarray, share: float) -> np.ndarray:
    """A mask. A class keeps at least one name on each side, if it has two."""
    labels = labels if labels.ndim == 1 else np.zeros(len(labels), int)
    hashes = np.fromiter(map(zlib.crc32, names), np.uint32)
    order = np.lexsort((plan.random_bits(hashes, "holdout"), labels))
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.unique(labels, return_counts=True)[1].cumsum()[:-1]):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        held[members[:count]] = True
    return held


def by_name(source: Any, share: float, spell: Callable[[str], str] = composed) -> np.ndarray:
    """`choose`, for a source that has `names` and `labels`."""
    labels = np.zeros(len(source), int) if source.labels is None else source.labels
    return choose(source.names.as_bytes(spell), labels, share)


def divide(source: Any, held: np.ndarray) -> dict[str, Any]:
    """`source` needs `subset`, as `Files` has it."""
    if not held.any():
        raise UserError("The data has one sample, or group, per class: too few to hold any out.")
    log.info(
        f"The data has no validation split, so {held.mean():.0%} of it is held out "
        f"({held.sum():,} of {len(source):,} samples)."
    )
    return {"train": source.subset(~held), "val": source.subset(held)}


def fill(splits: Splits, source: Any, is_val: np.ndarray, draw: Callable[[], np.ndarray]) -> Splits:
    """Put the samples of `source`, which needs `subset`, in their splits.

    `is_val` marks those that the data has for validation. If it has none, `draw` gives the mask of
    a holdout, by calling `choose`.
    """
    if not splits.training:
        splits["val"] = source
    elif "val" in splits.parts:
        splits.update(train=source.subset(~is_val), val=source.subset(is_val))
    else:
        splits.update(divide(source, draw()))
    return splits


def from_class_folders(
    files: Any, training: bool, choice: Choice, share: float, spell: Callable[[str], str] = composed
) -> Splits:
    """For a root with no folders of splits. A path such as cat/test/0.jpg may still state one."""
    parts = in_paths(files.names, choice, files.classes)
    if training and not parts and choice[0] != WHOLE:
        refuse_hidden_split(Path(files.folder))
    splits, role = by_row(parts, len(files), files.folder, training, choice)
    used = files if (role != "").all() else files.subset(role != "")
    return fill(splits, used, role[role != ""] == "val", lambda: by_name(used, share, spell))


def refuse_hidden_split(root: Path) -> None:
    to_go_on = f"pass data.train_split={WHOLE} to take the data as one."
    is_test = is_usual(root.name) and role_of(root.name) == "test"
    if is_test and suggested("train", subfolders(root.parent)):
        raise UserError(f"{root} is a test split. Train on data.root={root.parent}, or {to_go_on}")
    if 1 < len(names := subfolders(root)) < 5:
        shared = sorted(set.intersection(*(set(subfolders(root / name)) for name in names)))
        if len(shared) > 1:
            raise UserError(
                f"In {root}, {few(names)} each hold {few(shared)}. If those are the classes, name "
                f"the splits, as in data.train_split={names[0]} data.val_split={names[1]}.\n"
                f"If {few(names)} are the classes, {to_go_on}"
            )


def from_split_folders(root: Path, sources: list[Any], split: str, share: float) -> dict[str, Any]:
    """The folders of one split as one source; or, with a `share`, as train and its holdout.

    Held-out files are named from `root`, which is how a checkpoint comes to list them.
    """
    source = sources[0] if len(sources) == 1 else joined(root, sources)
    if not share:
        return {split: source}
    found = divide(source, by_name(source, share))
    return found | {"val": joined(root, [found["val"]])}


def joined(root: Path, sources: list[Any]) -> Any:
    names = Names()
    for source in sources:
        prefix = f"{source.folder}/".removeprefix(f"{root}/")
        names.extend(prefix + name for name in source.names)
    labels = None if sources[0].labels is None else np.concatenate([s.labels for s in sources])
    return replace(sources[0], folder=str(root), names=names, labels=labels)
