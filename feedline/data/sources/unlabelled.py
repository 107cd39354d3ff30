"""Sources for a trained model that have no targets. Each sample gets a placeholder for one."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image
from torch import Tensor

from feedline.data.batch import Target
from feedline.data.images import formats
from feedline.data.sources import Content, Source
from feedline.data.sources.index import Listed, Listing, Names, no_files_error, read_file
from feedline.errors import UserError

Input = str | os.PathLike[str] | Image.Image | Tensor


@dataclass
class Unlabelled(Listed):
    """The source of mode=predict: files, which `load` reads."""

    load: Callable[[str], bytes | Tensor]
    placeholder: Target

    def read(self, index: int) -> tuple[bytes | Tensor, Target]:
        return self.load(self.name(index)), self.placeholder


def in_folder(
    root: Path, placeholder: Target, classes: list[str], of_tensors: bool, image_key: str | None
) -> Unlabelled:
    """Return a source of every image or tensor file under `root`, or of just that one file."""
    if not root.exists():
        raise UserError(f"data.root={root} is not a folder or a file.")
    extensions: tuple[str, ...] = formats.EXTENSIONS
    load: Callable[[str], bytes | Tensor] = read_file
    if of_tensors:
        from feedline.data.sources import tensors  # a fork may delete it

        extensions, load = tensors.EXTENSIONS, partial(tensors.read_image, key=image_key)
    finder = Listing(extensions)
    if not (names := Names(finder.walk(root) if root.is_dir() else [root.name])):
        raise no_files_error(root, extensions, "Check data and data.root.")
    finder.report(root)
    folder = root if root.is_dir() else root.parent
    return Unlabelled(str(folder), names, None, classes, load, placeholder)


@dataclass
class Given(Source):
    """Images that are already at hand, or their paths: those of feedline.load's caller, say."""

    images: Sequence[Input]
    placeholder: Target
    classes: list[str] = field()

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        image = self.images[index]
        return f"image {index}" if isinstance(image, Image.Image | Tensor) else os.fspath(image)

    def read(self, index: int) -> tuple[Content, Target]:
        if isinstance(image := self.images[index], Tensor):
            return image.cpu().contiguous(), self.placeholder
        if isinstance(image, Image.Image):
            return image.copy(), self.placeholder
        return read_file(os.fspath(image)), self.placeholder
