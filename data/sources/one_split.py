"""Which files of a folder feedline.Loader reads, for the one split that it is asked for."""

from pathlib import Path

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources.folder import by_class
from feedline.data.sources.holdout import hold_out
from feedline.data.sources.index import Files, Listing, composed, subfolders
from feedline.data.sources.layout import few, split_folders, split_named
from feedline.errors import UserError
from feedline.logs import log


def one_split(root: Path, split: str, classes: list[str] | None, holdout: float) -> Files:
    """`root` may also be one split's own folder, as ImageFolder takes it."""
    folders, finder, own = split_folders(root), Listing(EXTENSIONS), split_named(root.name)
    beside = split_folders(root.parent) if own else {}
    if not folders and split == "val" and own in ("val", "test"):
        folders = beside | {"val": root}
    elif not folders and len(beside) > 1:
        if own != split:
            raise UserError(f'{root} is not the "{split}" split. Pass {root.parent}, or set split.')
        folders = {split: root}
    elif not folders:
        files = by_class(root, classes, finder, training=True)
        if holdout:
            log.warning(f"{root} has no val/, so {holdout:.0%} is held out. holdout=0 uses it all.")
        return hold_out(files, holdout)[split] if holdout else files
    if split not in folders:
        raise UserError(f"{root} has no {split}/ folder. Pass one of: {few(subfolders(root))}.")
    if classes is None and "train" in folders:  # the labels follow train/
        classes = sorted(set(map(composed, subfolders(folders["train"]))))
    return by_class(folders[split], classes, finder, split == "train")
