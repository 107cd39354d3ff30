"""Why a folder cannot be used: what it holds, beside what was expected."""

from pathlib import Path

from feedline.data.sources.index import Listing, few, loose_in, subfolders
from feedline.data.sources.splits import WHOLE, NoLabels, is_usual
from feedline.errors import UserError

ARRAYS = "Save each as a tensor, for data=tensors, or read them with a Dataset, for data=torch."
REMEDIES = {
    (".jpg", ".jpeg", ".png"): "For image files, use data=folder.",
    (".pt", ".pth"): "For tensors, use data=tensors.",
    (".tar",): "For shards, use data=shards.",
    (".parquet",): "For Parquet files, use data=parquet.",
    (".dcm", ".dicom"): "DICOM is not read. Convert it to PNG, or use a Dataset and data=torch.",
    (".npy", ".npz", ".nii", ".mat", ".h5"): f"Arrays of that kind are not read. {ARRAYS}",
    (".zip", ".gz", ".7z", ".rar"): "Unpack them first.",
}


def require_folder(root: Path) -> None:
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")


def no_files(folder: Path, extensions: tuple[str, ...], otherwise: str = "") -> UserError:
    """For a folder with no file of the kind that is wanted. It names the kinds that are there."""
    finder = Listing(extensions)
    list(finder.walk(folder))
    missing = f"{folder} has no {finder.kinds} files"
    if not (others := finder.left_out.most_common()):
        return UserError(f"{missing}. {otherwise}".strip())
    counts = few([f"{count:,} {kind}" for kind, count in others])
    remedies = (text for kind, _ in others for kinds, text in REMEDIES.items() if kind in kinds)
    usual = f"A file is read if its name ends in {few(extensions)}."
    return UserError(f"{missing}, but it has: {counts}. {next(remedies, usual)}")


def empty_class(folder: Path, counts: dict[str, int], finder: Listing) -> UserError:
    filled = [name for name, count in counts.items() if count]
    empty = folder / next(name for name in counts if name not in filled)
    if len(filled) == 1 and only_folders(inner := folder / filled[0], finder):
        return UserError(f"{empty} has no {finder.kinds} files. Try data.root={inner}")
    return no_files(empty, finder.extensions, "Add some, or remove it.")


def check_classes(
    folder: Path, found: dict[str, str], classes: list[str], finder: Listing, training: bool
) -> None:
    """Whether the subfolders that were `found` can really be the classes."""
    if not any(Listing(finder.extensions).walk(folder)):
        raise no_files(folder, finder.extensions)
    hint = "" if training else " Or list their classes in data.val_labels=FILE."
    if not found:
        if training and is_usual(folder.name):
            hint = f" If {folder.name} is itself a class, pass data.train_split={WHOLE}"
        raise NoLabels(f"{folder} has no class folders. Put each file in {folder}/CLASS/.{hint}")
    unknown, first = sorted(set(found.values()) - set(classes)), folder / next(iter(found))
    if len(found) == 1 and (unknown or (len(classes) == 1 and only_folders(first, finder))):
        raise NoLabels(
            f"{folder} holds only {first.name}/, which is not a class. Try data.root={first}, or "
            f"move the files into {folder}/CLASS/.{hint}"
        )
    if unknown:
        raise UserError(
            f"{folder} has folders that are not among the {len(classes)} classes: {few(unknown)}. "
            "Rename or remove them, or add them to train/ and to any data.classes file."
        )


def refuse_split_among_classes(folder: Path, names: list[str]) -> None:
    for name in filter(is_usual, names):
        if inside := sorted(set(subfolders(folder / name)) & set(names) - {name}):
            raise UserError(
                f"{folder / name} holds the classes {few(inside)}, as a split does. Move it beside "
                f"{folder.name}/ or, if it is a class, list the classes in data.classes=FILE."
            )


def only_folders(folder: Path, finder: Listing) -> bool:
    return bool(subfolders(folder)) and not loose_in(folder, finder)
