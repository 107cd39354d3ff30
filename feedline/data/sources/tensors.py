"""One torch.save file per example, in folders that are laid out as data=folder's are.

A file holds a bare image tensor (inside a class folder), an (image, target) pair, or a dict.
Whole-number targets are classes; float targets mean regression. items.py has the other forms.
"""

import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from PIL.Image import Image
from torch import Tensor

from feedline import keys, world
from feedline.data.batch import Target
from feedline.data.images.formats import MAX_PIXELS
from feedline.data.sources import SplitKey
from feedline.data.sources.classes import check_label, numbered_classes, refuse_unclear_numbers
from feedline.data.sources.folder import by_class
from feedline.data.sources.folder_faults import no_files
from feedline.data.sources.folder_splits import open_root
from feedline.data.sources.index import Listed, Listing, Names, few, read_file
from feedline.data.sources.items import further_fields, is_picture, is_vector, unusual
from feedline.data.sources.splits import Splits
from feedline.errors import UserError
from feedline.logs import log

EXTENSIONS = (".pt", ".pth")


@dataclass
class Tensors(Listed):
    """`labels` come from the class folders if the files are bare tensors, or else are None."""

    image_key: str | int | None
    target_key: str | int | None
    fields: list[str] | None = None  # the further ones. An empty list gives only plain pairs
    by_name: bool = False  # whether a target is a class's name, and not its place in `classes`

    def read(self, index: int) -> Any:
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
        if str(number) not in self.classes:
            raise ValueError(f"its class is {number}, which is not among {few(self.classes)}")
        return self.classes.index(str(number))

    def open(self, index: int) -> dict[str, Any]:
        content = load(self.name(index))
        image, target = (
            pick(content, "image", self.image_key),
            pick(content, "target", self.target_key),
        )
        further = {name: content[name] for name in self.fields or ()}
        return as_sample(image, target, pairs_only=self.fields == []) | further

    def readable_targets(self, indices: range) -> Iterator[Target | None]:
        """Of the files that can be read. The others are reported when their batch comes."""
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
) -> Splits:
    def index(folder: Path, split: str, classes: list[str] | None) -> Tensors:
        finder = Listing(EXTENSIONS, spell=str)
        source = Tensors(str(folder), Names(finder.walk(folder)), None, [], image_key, target_key)
        source = replace(source, fields=fields)
        target = first_target(source := with_keys(source))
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
    """With the keys that its files turn out to have: image or images, and so on, and any others."""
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
        further = further_fields(content, found.values(), source.fields)
        return replace(source, inferred=found, fields=further or source.fields)
    return source


def count_classes(source: Tensors) -> list[str]:
    log.info(f"Reading all of {source.folder} to count the classes. data.classes spares this.")
    share = source.readable_targets(range(world.rank(), len(source), world.size()))
    largest = max((target for target in share if isinstance(target, int)), default=0)
    return numbered_classes(world.largest(largest), Path(source.folder))


def first_target(source: Tensors) -> Target | None:
    """The first file that can be read shows which kind of data set this is."""
    if not len(source):
        raise no_files(Path(source.folder), EXTENSIONS)
    for target in source.readable_targets(range(min(len(source), 1000))):
        return target
    try:
        return source.open(0).get("target")
    except Exception as error:
        raise UserError(f"Cannot read {source.name(0)}, or those after it: {error}") from error


def load(path: str) -> Any:
    try:
        # A CUDA tensor would otherwise load onto the GPU that saved it.
        return torch.load(io.BytesIO(read_file(path)), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError):
        raise ValueError(
            "it is damaged, or holds objects other than tensors and plain values (NumPy "
            "arrays, for example). Loading those could run code, so it is refused"
        ) from None


def pick(content: Any, role: str, key: str | int | None) -> Any:
    """A file's "image" or "target", or None if it has none."""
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
    """The image alone, from a file that need not have a target."""
    return as_image(pick(load(path), "image", key))


def as_sample(image: Any, target: Any, pairs_only: bool, floats: bool = False) -> dict[str, Any]:
    if pairs_only or not (sample := unusual(image, target)):
        sample = {"image": image, "target": None if target is None else as_target(target, floats)}
    if not isinstance(sample["image"], Image | bytes | list | tuple | None):
        sample["image"] = as_image(sample["image"])
    return {name: value for name, value in sample.items() if value is not None}


def as_image(image: Any) -> Tensor:
    """A vector, such as one of tokens, stays as it is."""
    if is_vector(image):
        return torch.as_tensor(image)
    if not isinstance(image, Tensor):
        raise ValueError(f"its image is a {type(image).__name__}, not a tensor")
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise ValueError(f"its image is {image.dtype}. Save it as uint8, or scaled, as float")
    shape = list(image.shape)
    if image.dim() not in (2, 3) or not image.numel():
        raise ValueError(f"its image has shape {shape}, not [C, H, W] or [H, W]")
    if image.dim() == 3 and shape[2] <= 4 < min(shape[:2]):
        raise ValueError(f"its shape {shape} looks like [H, W, C]. Save image.permute(2, 0, 1)")
    if shape[-2] * shape[-1] > MAX_PIXELS:
        raise ValueError(f"its shape {shape} is over the limit of {MAX_PIXELS:,} pixels")
    image = image.detach().reshape(-1, *shape[-2:])
    return (image.float() if image.is_floating_point() else image).contiguous()


def as_target(saved: Any, floats: bool = False) -> Target:
    """Without `floats`, a whole number is a class."""
    try:
        target = torch.as_tensor(saved).detach()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"its target is {saved!r:.40}, not a number or a tensor") from None
    if not floats and not target.is_floating_point():
        if target.numel() != 1:
            raise ValueError(
                "its target is several whole numbers. Give floats, unless it is a class"
            )
        return int(target)
    if not target.numel() or not target.isfinite().all():
        raise ValueError("its target is empty, infinite or NaN")
    return target.float().flatten()
