"""Predicted masks, as palette PNG files of each image's own size."""

import io
from pathlib import Path, PurePath

import numpy as np
from PIL import Image

from feedline.data.dataset import Dataset
from feedline.data.fields.masks import IGNORE, geometry_of, nearest
from feedline.data.plan import Job, uniform
from feedline.data.sources import read
from feedline.files import write_atomically, writing

COLOURS = (64 + 191 * uniform(np.arange(256), 3, "colours")).astype(np.uint8)
COLOURS[0], COLOURS[IGNORE] = 0, 255


class MaskFiles:
    def __init__(self, folder: Path, dataset: Dataset) -> None:
        self.folder, self.dataset, self.taken = folder, dataset, set[PurePath]()

    def write(self, index: int, name: str, mask: np.ndarray) -> str:
        """`mask` is as the model gave it, for the image called `name`. Returns the file's name."""
        path = PurePath("masks", name).with_suffix(".png")
        if path.is_absolute() or ".." in path.parts or path in self.taken:
            path = PurePath("masks", f"{PurePath(name).stem}.{index}.png")
        self.taken.add(path)
        picture = Image.fromarray(at_own_size(self.dataset, index, mask))
        picture.putpalette(COLOURS.tobytes())
        picture.save(content := io.BytesIO(), "PNG")
        with writing(self.folder):
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / path, content.getvalue())
        return str(path)


def at_own_size(dataset: Dataset, index: int, mask: np.ndarray) -> np.ndarray:
    """Undoes the validation crop. What that left out of the upright image becomes IGNORE."""
    content = read(dataset.sources["val"], index)[0]
    height, width, orientation = geometry_of(getattr(content, "image", content))
    size = (width, height) if orientation >= 5 else (height, width)
    (view,) = dataset.views(Job("val", 0, np.array([index])), np.array([size]))
    left, top, width, height, new_width, new_height, x, y, flip = view.tolist()
    rows = nearest(np.arange(size[0]) - top, new_height, height) - y
    columns = nearest(np.arange(size[1]) - left, new_width, width) - x
    bordered = np.pad(mask[:, ::-1] if flip else mask, 1, constant_values=IGNORE)
    return bordered[np.ix_(rows.clip(-1, mask.shape[0]) + 1, columns.clip(-1, mask.shape[1]) + 1)]
