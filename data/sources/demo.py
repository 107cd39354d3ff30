"""A small data set that needs no download: JPEG files of six patterns, in random colours."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedline.data.sources import folder
from feedline.data.sources.splits import Splits
from feedline.errors import UserError
from feedline.files import create_once
from feedline.logs import log

# Each survives any crop and a flip. x and y are in radians.
PATTERNS = {
    "checks": lambda x, y: np.sin(x) * np.sin(y) > 0,
    "columns": lambda x, y: np.sin(x) > 0,
    "diagonals": lambda x, y: np.sin((x + y) / np.sqrt(2)) > 0,
    "dots": lambda x, y: np.sin(x) + np.sin(y) > 1,
    "plain": lambda x, y: np.zeros_like(x, bool),
    "rows": lambda x, y: np.sin(y) > 0,
}
PER_CLASS = {"train": 320, "val": 50}


def splits(root: Path, classes: list[str] | None, training: bool, **keys: Any) -> Splits:
    """Draw the demo images if `root` lacks them, and return its splits as data=folder does."""
    create_once(root, generate)
    is_demo = all((root / "val" / name).is_dir() for name in PATTERNS)  # or it is the user's folder
    if is_demo and not training and not PATTERNS.keys() <= set(classes or ()):
        raise UserError(
            f"{root} holds the demo images, and the model does not know their classes. "
            "Name the data to score it on, as in data=folder data.root=PATH."
        )
    return folder.splits(root, classes, training, **keys)


def generate(root: Path) -> None:
    """Write the demo's JPEG files into class folders under `root`."""
    log.info("Generating the demo images.")
    rng = np.random.default_rng(0)
    for split, count in PER_CLASS.items():
        for name in PATTERNS:
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                draw(name, rng).save(root / split / name / f"{number:03}.jpg", quality=90)


def draw(pattern: str, rng: np.random.Generator) -> Image.Image:
    """Return an image of one pattern, in a random size and random colours."""
    height, width = rng.integers(48, 112, size=2)
    period = rng.uniform(12, 20)
    waves = [np.arange(side) * 2 * np.pi / period + rng.uniform(0, 7) for side in (width, height)]
    x, y = np.meshgrid(*waves)
    dark, light = rng.uniform(0, 110, size=3), rng.uniform(145, 255, size=3)
    ink, paper = rng.permutation([dark, light])
    pixels = paper + (ink - paper) * PATTERNS[pattern](x, y)[..., None]
    pixels += rng.normal(0, 10, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
