"""Makes an exported model's input from an image file, as its validation did.

Feedline copies this file into each export. It needs NumPy, Pillow and the model.json beside it.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

ABOUT = json.loads(Path(__file__).with_name("model.json").read_text())


def preprocess(path: str | Path) -> np.ndarray:
    """Return an image file as a batch of one: float32 [1, 3, H, W]."""
    with Image.open(path) as file:
        image = to_rgb(ImageOps.exif_transpose(reduced(file)))
    if ABOUT["max_side"] and max(image.size) > ABOUT["max_side"]:
        image = ImageOps.contain(image, (ABOUT["max_side"],) * 2, Image.Resampling.BILINEAR)
    pixels = (np.asarray(resize_and_crop(image)) / 255 - ABOUT["mean"]) / ABOUT["std"]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def reduced(file: Image.Image) -> Image.Image:
    """Decode a JPEG at a reduced size if it is far larger than `max_side`."""
    factor = (ABOUT["max_side"] or np.inf) / max(file.size)
    if factor > 1 / 3 or file.format not in ("JPEG", "MPO"):
        return file
    width, height = (max(1, round(side * factor)) for side in file.size)
    draft = file.draft(None, (int(1.5 * width), int(1.5 * height)))
    return file.resize((width, height), Image.Resampling.BILINEAR, draft[1]) if draft else file


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, with transparent pixels on the model's background."""
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        levels = np.asarray(image) / (ABOUT["max_value"] or 65535)
        image = Image.fromarray(np.rint(255 * levels.clip(0, 1)).astype(np.uint8))
    if ABOUT["background"] and image.has_transparency_data:
        ground = Image.new("RGBA", image.size, tuple(ABOUT["background"]))
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    return image.convert("RGB")


def resize_and_crop(image: Image.Image) -> Image.Image:
    """Resize and crop as validation did.

    Sizes here are (width, height), as in Pillow. Those in model.json are [height, width].
    """
    whole, crop = np.array(image.size), np.array(ABOUT["crop"][::-1])
    size = np.broadcast_to(ABOUT["resize"], 2)[::-1]
    if ABOUT["fit"] == "cover":
        size = np.maximum(size, size[::-1] * whole // whole[::-1])
    corner = np.rint((size - crop) / 2)
    if ABOUT["fit"] == "pad":
        size = np.rint(whole * min(crop / whole)).clip(1).astype(int)
        corner = -((crop - size) // 2)
    image = image.resize(size.tolist(), Image.Resampling[ABOUT["interpolation"].upper()])
    return image.crop((*corner, *(corner + crop)))  # what lies outside the image is black
