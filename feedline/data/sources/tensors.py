"""data=tensors: one torch.save file per example, in folders laid out as data=folder's are.

A file holds a bare image tensor (inside a class folder), an (image, target) pair, or a dict.
Whole-number targets are classes; float targets mean regression. items.py has the other forms.
"""

import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from feedline import keys, world
from feedline.data.batch import Target
from feedline.data.sources import SplitKey
from feedline.data.sources.classes import check_label, numbered_classes, refuse_unclear_numbers
from feedline.data.sources.folder import by_class, open_root
from feedline.data.sources.index import Listed, Listing, Names, few, no_files_error, read_file
from feedline.data.sources.items import Further, as_image, as_sample, is_picture
from feedline.data.sources.splits import Splits
from feedline.errors import UserError
from feedline.logs import log

EXTENSIONS = (".pt", ".pth")
USUAL_KEYS = {"image", "images", "target", "targets"}


@dataclass
class Tensors(Listed):
    """A source of tensor files. It has `labels` only for bare tensors in class folders."""

    image_key: str | int | None
    target_key: str | int | None
    fields: list[str] | None = None  # the further ones. An empty list gives only plain pairs
    by_name: bool = False  # whether a target is a class's name, and not its place in `classes`
    further: Further | None = None  # for files that hold dicts
    list_fields: Sequence[str] = ()
    unasked: Sequence[str] = ()

    def read(self, index: int) -> tuple[Any, ...] | dict[str, Any]:
        sample = self.open(index)
        if self.labels is not None:
            if "target" in sample:
                raise ValueError("bare tensors cannot be mixed with files that hold a target")
            sample["target"] = int(self.labels[index])
        elif isinstance(target := sample.get("target"), int) and self.classes:
            sample["target"] = self.label_named(target) if self.by_name else target
            check_label(sample["target"], self.classes)
        return tuple(sample.values()) if list(sample) == ["image", "target"] else sample

    def label_named(self, number: int) -> int:
        """Return the label of the class whose name is this number."""
        if str(number) not in self.classes:
            raise ValueError(f"its class is {number}, which is not among {few(self.classes)}")
        return self.classes.index(str(number))

    def open(self, index: int) -> dict[str, Any]:
        """Return a file's content as a dict of fields, with its target as it was saved."""
        content = load(self.name(index))
        further = self.further.of(content, self.name(index)) if self.further else {}
        image = pick(content, "image", self.image_key)
        target = pick(content, "target", self.target_key)
        return as_sample(image, target, pairs_only=self.fields == []) | further

    def readable_targets(self, indices: range) -> Iterator[Target | None]:
        """Yield the targets of the files that can be read. A bad one is reported with its batch."""
        for index in indices:
            with suppress(Exception):
                sample = self.open(index)
                yield sample.get("target", sample.get("mask"))


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    image_key: str | int | None = None,
    target_key: str | int | None = None,
    holdout: keys.Holdout = 0.1,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
    class_numbers: Literal["names", "places"] | None = None,
    fields: list[keys.Text] | None = None,
    list_fields: list[keys.Text] | None = None,
) -> Splits:
    """Return the sources of tensor files under `root`, by split. All ranks must call it."""

    def index(folder: Path, split: str, classes: list[str] | None) -> Tensors:
        finder = Listing(EXTENSIONS, spell=str)
        names = Names(finder.walk(folder))
        source = with_keys(Tensors(str(folder), names, None, [], image_key, target_key, fields))
        source.list_fields = list_fields or ()
        target = first_target(source)
        if target is None:
            files = by_class(folder, classes, Listing(EXTENSIONS, spell=str), split == "train")
            return replace(source, names=files.names, labels=files.labels, classes=files.classes)
        finder.report(folder)
        if isinstance(target, int):
            source.classes = count_classes(source) if classes is None else classes
            source.by_name = class_numbers == "names"
            if class_numbers is None:
                remedy = "Set data.class_numbers=names, or places to count from 0 in that list."
                refuse_unclear_numbers(source.classes, f"the files of {folder}", remedy)
        elif (training and split == "val") or target.ndim > 1:  # a mask's classes may be listed
            source.classes = classes or []
        return source

    return open_root(root, classes, training, (train_split, val_split, test_split), holdout, index)


def with_keys(source: Tensors) -> Tensors:
    """Return the source with the keys that its files have: image or images, and so on."""
    for index in range(min(len(source), 1000)):
        try:
            content = load(source.name(index))
        except (OSError, ValueError, RuntimeError):  # a bad file is reported when its batch comes
            continue
        if not isinstance(content, dict):
            break
        found = {
            f"{role}_key": given or next((k for k in (role, f"{role}s") if k in content), None)
            for role, given in (("image", source.image_key), ("target", source.target_key))
        }
        further = Further(content, found.values(), source.fields)
        further.known = further.known and further.known | USUAL_KEYS
        return replace(source, inferred=found, further=further, unasked=further.unasked)
    return source


def count_classes(source: Tensors) -> list[str]:
    """Read all files, and return classes numbered up to the largest. All ranks must call it."""
    log.info(f"Reading all of {source.folder} to count the classes. data.classes spares this.")
    share = source.readable_targets(range(world.rank(), len(source), world.size()))
    largest = max((target for target in share if isinstance(target, int)), default=0)
    return numbered_classes(world.largest(largest), Path(source.folder))


def first_target(source: Tensors) -> Target | None:
    """Return the target of the first file that can be read, which shows the kind of data set."""
    if not len(source):
        raise no_files_error(Path(source.folder), EXTENSIONS)
    for target in source.readable_targets(range(min(len(source), 1000))):
        return target
    try:
        return source.open(0).get("target")
    except Exception as error:
        raise UserError(f"Cannot read {source.name(0)}, or those after it: {error}") from error


def load(path: str) -> Any:
    """Return a file's content, on the CPU. Only tensors and plain values are unpickled."""
    try:
        # A CUDA tensor would otherwise load onto the GPU that saved it.
        return torch.load(io.BytesIO(read_file(path)), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError):
        raise ValueError(
            "it is damaged, or holds objects other than tensors and plain values (NumPy "
            "arrays, for example). Loading those could run code, so it is refused"
        ) from None


def pick(content: Any, role: str, key: str | int | None) -> Any:
    """Return a file's "image" or "target", or None if it has none."""
    if isinstance(content, Tensor):
        return content if role == "image" else None
    if isinstance(content, tuple | list) and len(content) == 2:
        return content[0 if role == "image" else 1]
    if not isinstance(content, dict):
        raise ValueError(f"it holds a {type(content).__name__}, not a tensor, a pair or a dict")
    for name in [key] if key else [role, f"{role}s"]:
        if name in content:
            return content[name]
    if not key and (role == "target" or not any(map(is_picture, content.values()))):
        return None
    raise ValueError(f"its keys are {list(content)}. Name one with data.{role}_key")


def read_image(path: str, key: str | int | None) -> Tensor:
    """Return the image alone, from a file that need not have a target."""
    return as_image(pick(load(path), "image", key))
