"""What every layout has in common: a folder for each split."""

import re
from pathlib import Path

from feedline.data.sources.index import few, subfolders
from feedline.errors import UserError
from feedline.logs import log

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
FILLERS = re.compile(r"([\W_\d]|set|data|images|split)+$")


def split_named(name: str) -> str | None:
    """The split that a name such as Training, test_set, seg_train or val2017 stands for."""
    word = re.split(r"[\W_]", FILLERS.sub("", name.lower()))[-1]
    return next((split for split, words in SPLIT_NAMES.items() if word in words), None)


def split_folders(root: Path) -> dict[str, Path]:
    """Those of "train", "val" and "test" that `root` has."""
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")
    inside, folders = subfolders(root), {}
    for split, names in SPLIT_NAMES.items():
        found = [name for name in inside if name.lower() in names]
        # A class may be named bullet_train or test_tube. A split has class folders inside it.
        found = found or [n for n in inside if split_named(n) == split and subfolders(root / n)]
        if len(found) > 1 and split != "test":
            raise UserError(f"{root} has both {' and '.join(found[:2])}. Keep one of them.")
        if found:
            folders[split] = root / found[0]
    if list(folders) in (["train"], ["test"]) and inside[2:] and not subfolders(*folders.values()):
        return {}  # bus/, car/ and train/
    return folders


def find_splits(root: Path, training: bool, optional: bool = False) -> dict[str, Path]:
    """The folders of "train" (if `training`) and "val". If `optional`, there may be neither."""
    folders, wanted = split_folders(root), ("train", "val") if training else ("val",)
    if optional and not folders:
        return {}
    if "val" not in folders and "test" in folders:
        folders["val"] = folders["test"]
        chosen = ", and it chooses best.pt, so that score is no longer a fair test" * training
        log.info(f"There is no val/, so {folders['val']} is used for validation{chosen}.")
    if others := [
        n for n in subfolders(root) if training and root / n not in map(folders.get, wanted)
    ]:
        log.info(f"Not used, in {root}: {few(others)}.")
    for split in wanted:
        if split not in folders:
            hint = f"Create it, or rename a folder: it has {few(subfolders(root)) or 'none'}."
            if optional and "train" in folders:
                hint += f"\nOr pass data.root={folders['train']} to hold a share out."
            raise UserError(f"{root} has no {split}/ folder. {hint}")
    return {split: folders[split] for split in wanted}
