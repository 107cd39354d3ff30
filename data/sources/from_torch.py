"""Any map-style torch Dataset whose items are (image, target)."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.data.batch import Target
from feedline.data.sources import Content
from feedline.data.sources.layout import check_label
from feedline.data.sources.tensors import as_image, as_target
from feedline.errors import UserError


class FromTorch:
    def __init__(self, dataset: Any, classes: list[str] | None) -> None:
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise UserError(
                f"A {type(dataset).__name__} cannot be read by position. Give a folder's path, a "
                "Feedline source, or a Dataset that has __getitem__ and __len__."
            )
        if not len(dataset):
            raise UserError(f"This {type(dataset).__name__} is empty.")
        self.dataset = dataset
        self.classes = classes or [str(name) for name in getattr(dataset, "classes", [])]

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, index: int) -> str:
        return f"{type(self.dataset).__name__}[{index}]"

    def read(self, index: int) -> tuple[Content, Target]:
        if not isinstance(item := self.dataset[index], tuple | list) or len(item) != 2:
            raise ValueError(f"it is a {type(item).__name__}, not a pair of an image and a target")
        image, target = item[0], as_target(item[1])
        if isinstance(target, int) and self.classes:
            check_label(target, self.classes)
        if isinstance(image, Image.Image):
            return image.copy(), target  # decoding it may change it
        if isinstance(image, np.ndarray):  # [H, W] or [H, W, C], as NumPy's image libraries have it
            image = torch.tensor(np.atleast_3d(image).copy()).permute(2, 0, 1)
        return image if isinstance(image, bytes) else as_image(image), target
