"""A small data set with masks that needs no download: a warm disc and a cool box, on noise."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from feedline.logs import log

COUNTS = {"train": 160, "val": 32}
COLOURS = np.array([[110, 110, 110], [200, 120, 70], [70, 120, 200]])  # background, disc, box


def generate(root: Path) -> None:
    """Write the demo's images and masks under `root`. data=masks calls this on first use."""
    log.info("Generating the demo images and their masks.")
    rng = np.random.default_rng(0)
    for split, count in COUNTS.items():
        for part in "images", "masks":
            (root / split / part).mkdir(parents=True)
        for number in range(count):
            image, mask = draw(rng)
            image.save(root / split / "images" / f"{number:03}.jpg", quality=90)
            mask.save(root / split / "masks" / f"{number:03}.png")


def draw(rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    size = rng.integers(96, 160, size=2)
    pen = ImageDraw.Draw(mask := Image.new("L", size.tolist()))
    for number, shape in enumerate([pen.ellipse, pen.rectangle], 1):
        corner = rng.integers(0, size - 64)
        shape([*corner, *corner + rng.integers(36, 64, size=2)], fill=number)
    colours = COLOURS + rng.normal(0, 15, (3, 3))
    pixels = colours[np.asarray(mask)] + rng.normal(0, 20, (*size[::-1], 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask
