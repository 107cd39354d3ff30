"""A source for a trained model, of images that have no targets."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image
from torch import Tensor

from feedline.data.batch import Target
from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources import Content, Source
from feedline.data.sources.folder import without_labels
from feedline.data.sources.index import Listing, Names, read_file
from feedline.errors import UserError

Input = str | os.PathLike[str] | Image.Image | Tensor


@dataclass
class Given(Source):
    """Images that are at hand, or their paths. Each gets a placeholder for a target."""

    images: Sequence[Input] | Names
    placeholder: Target
    classes: list[str] = field()
    folder: str = ""  # that the paths start from
    load: Callable[[str], Content] = read_file

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        if isinstance(image := self.images[index], Image.Image | Tensor):
            return f"image {index}"
        return os.path.join(self.folder, image)

    def read(self, index: int) -> tuple[Content, Target]:
        if isinstance(image := self.images[index], Tensor):
            return image.cpu().contiguous(), self.placeholder
        if isinstance(image, Image.Image):
            return image.copy(), self.placeholder
        return self.load(self.name(index)), self.placeholder


def in_folder(
    root: Path, placeholder: Target, classes: list[str], of_tensors: bool, image_key: str | None
) -> Given:
    """Return mode=predict's source: every image or tensor file under `root`, or that one file."""
    finder, source = Listing(EXTENSIONS), Given([root], placeholder, classes)
    if of_tensors:
        from feedline.data.sources import tensors  # a fork may delete it

        finder = Listing(tensors.EXTENSIONS)
        source.load = partial(tensors.read_image, key=image_key)
    if root.is_dir():
        source.folder, source.images = str(root), without_labels(root, finder).names
    elif not root.exists():
        raise UserError(f"data.root={root} is not a folder or a file.")
    return source
