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


def find_splits(root: Path, training: bool, optional: bool = False) -> dict[str, Path]:
    """The folders of "train" (if `training`) and "val". If `optional`, there may be neither."""
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")
    inside = subfolders(root)
    found = {
        split: [name for name in inside if name.lower() in names]
        for split, names in SPLIT_NAMES.items()
    }
    if optional and not any(found.values()):
        return {}
    folders = {}
    for split in ("train", "val") if training else ("val",):
        if len(found[split]) > 1:
            raise UserError(f"{root} has both {' and '.join(found[split])}. Keep one of them.")
        if not found[split]:
            hint = f"Create it, or rename a folder: it has {few(inside) or 'none'}."
            if optional and split == "val":
                hint += f"\nOr pass data.root={root / found['train'][0]} to hold a share out."
            raise UserError(f"{root} has no {split}/ folder. {hint}")
        folders[split] = root / found[split][0]
    return folders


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
