"""What every layout has in common: a folder per split, and perhaps a file of class names."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import charset_normalizer

from feedline.data.sources.index import subfolders
from feedline.errors import UserError

MAX_CLASSES = 1_000_000
SPLIT_NAMES = {"train": ("train",), "val": ("val", "valid", "validation")}


def split_folders(root: Path) -> dict[str, Path]:
    """Those of "train" and "val" that `root` has."""
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")
    inside, folders = subfolders(root), {}
    for split, names in SPLIT_NAMES.items():
        if len(found := [name for name in inside if name.lower() in names]) > 1:
            raise UserError(f"{root} has both {' and '.join(found)}. Keep one of them.")
        if found:
            folders[split] = root / found[0]
    return folders


def find_splits(root: Path, training: bool, optional: bool = False) -> dict[str, Path]:
    """The folders of "train" (if `training`) and "val". If `optional`, there may be neither."""
    folders, wanted = split_folders(root), ("train", "val") if training else ("val",)
    if optional and not folders:
        return {}
    for split in wanted:
        if split not in folders:
            hint = f"Create it, or rename a folder: it has {few(subfolders(root)) or 'none'}."
            if optional and split == "val":
                hint += f"\nOr pass data.root={folders['train']} to hold a share out."
            raise UserError(f"{root} has no {split}/ folder. {hint}")
    return {split: folders[split] for split in wanted}


def read_lines(path: Path) -> list[str]:
    """A text file's lines, without blank ones or the space around them."""
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    lines = [line.strip() for line in normalize("NFC", str(text or "")).splitlines()]
    if not any(lines):
        raise UserError(f"{path} is empty, or is not text. Save it as plain text in UTF-8.")
    return [line for line in lines if line]


def read_classes(path: Path) -> list[str]:
    classes = read_lines(path)
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{path} lists a class more than once: {few(repeated)}.")
    return classes


def numbered_classes(largest: int, where: Path) -> list[str]:
    """Names for classes that have only numbers."""
    if largest >= MAX_CLASSES:
        raise UserError(f"{where} has class number {largest:,}; the limit is {MAX_CLASSES - 1:,}.")
    return [str(number) for number in range(max(largest, 0) + 1)]


def check_label(label: int, classes: list[str]) -> None:
    if not 0 <= label < len(classes):
        raise ValueError(f"its class is {label}, but the classes are 0 to {len(classes) - 1}")


def few(names: Sequence[str]) -> str:
    """The start of a list that may be long, for a message."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
