"""One torch.save file per example, under ROOT/train/ and ROOT/val/.

A file holds a bare image tensor (inside a class folder), an (image, target) pair, or a dict.
Whole-number targets are classes; float targets mean regression.
"""

import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline import keys, world
from feedline.data.batch import Target
from feedline.data.images.formats import MAX_PIXELS
from feedline.data.sources.classes import check_label, numbered_classes, numbers_disagree
from feedline.data.sources.folder import by_class
from feedline.data.sources.index import Listing, Names, read_file
from feedline.data.sources.layout import few, find_splits
from feedline.errors import UserError
from feedline.logs import log

EXTENSIONS = (".pt", ".pth")


@dataclass
class Tensors:
    folder: str
    names: Names
    image_key: str | int | None
    target_key: str | int | None
    classes: list[str]
    labels: np.ndarray | None = None  # from the class folders, if the files are bare tensors

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return f"{self.folder}/{self.names[index]}"

    def read(self, index: int) -> tuple[Tensor, Target]:
        image, target = self.open(index)
        if (target is None) != (self.labels is not None):
            raise ValueError("bare tensors cannot be mixed with files that hold a target")
        if self.labels is not None:
            return as_image(image), int(self.labels[index])
        target = as_target(target)
        if isinstance(target, int) and self.classes:
            check_label(target, self.classes)
        return as_image(image), target

    def open(self, index: int) -> tuple[Any, Any]:
        """The image and the target (None for a bare tensor), as they were saved."""
        content = load(self.name(index))
        return pick(content, "image", self.image_key), pick(content, "target", self.target_key)

    def targets(self, indices: range) -> Iterator[Target | None]:
        """Of the files that can be read. The others are reported when their batch comes."""
        for index in indices:
            with suppress(Exception):
                _, target = self.open(index)
                yield None if target is None else as_target(target)


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    image_key: str | int | None = None,
    target_key: str | int | None = None,
) -> dict[str, Tensors]:
    sources: dict[str, Tensors] = {}
    for split, folder in find_splits(root, training).items():
        finder = Listing(EXTENSIONS, spell=str)
        source = Tensors(str(folder), Names(finder.walk(folder)), image_key, target_key, [])
        target = first_target(source)
        if target is None:
            files = by_class(folder, classes, Listing(EXTENSIONS, spell=str), split == "train")
            source.names, source.labels, classes = files.names, files.labels, files.classes
        elif isinstance(target, Tensor):
            classes = classes if sources else []
        elif classes is None:
            log.info(f"Reading all of {folder} to count the classes. data.classes spares this.")
            share = source.targets(range(world.rank(), len(source), world.size()))
            largest = max((target for target in share if isinstance(target, int)), default=0)
            classes = numbered_classes(world.largest(largest), folder)
        if target is not None:
            finder.report(folder)
            if isinstance(target, int) and numbers_disagree(classes or []):
                log.warning(
                    f"Targets count from 0 in this list, and are not names: {few(classes or [])}"
                )
        source.classes = classes or []
        sources[split] = source
    return sources


def first_target(source: Tensors) -> Target | None:
    """The first file that can be read shows which kind of data set this is."""
    if not len(source):
        raise UserError(f"{source.folder} has no .pt or .pth files. For images, use data=folder.")
    for target in source.targets(range(min(len(source), 1000))):
        return target
    try:
        return source.read(0)[1]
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
    """A file's "image" or "target". A bare tensor's target is None."""
    if isinstance(content, Tensor):
        return content if role == "image" else None
    if isinstance(content, tuple | list) and len(content) == 2:
        return content[0 if role == "image" else 1]
    if not isinstance(content, dict):
        raise ValueError(f"it holds a {type(content).__name__}, not a tensor, a pair or a dict")
    for name in [key] if key else [role, f"{role}s"]:
        if name in content:
            return content[name]
    raise ValueError(f"its keys are {list(content)}. Name one with data.{role}_key")


def read_image(path: str, key: str | int | None) -> Tensor:
    """The image alone, from a file that need not have a target."""
    return as_image(pick(load(path), "image", key))


def as_image(image: Any) -> Tensor:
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
