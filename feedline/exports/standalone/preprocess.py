"""Makes an exported model's input from an image file, as its validation did, and maps masks back.

Feedline copies this file into each export. It needs NumPy, Pillow and the model.json beside it.
"""

import json
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

ABOUT = json.loads(Path(__file__).with_name("model.json").read_text())


def preprocess(path: str | Path) -> np.ndarray:
    """Return an image file as a batch of one: float32 [1, 3, H, W].

    For a model of masks, the batch has as many tiles as it takes to cover the image.
    """
    image = resized(path)
    crops = np.array([np.asarray(image.crop(box)) for box in boxes(image)])  # with black borders
    pixels = (crops / 255 - ABOUT["mean"]) / ABOUT["std"]
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def postprocess(outputs: np.ndarray, path: str | Path) -> np.ndarray:
    """Turn the outputs for `preprocess(path)` into the upright image's mask: uint8 [H, W]."""
    image, (height, width) = resized(path), ABOUT["crop"]
    with Image.open(path) as file:
        size = ImageOps.exif_transpose(file).size
    # A tile counts least at its edges, where the model sees least around a pixel.
    down, across = np.arange(min(height, image.height)), np.arange(min(width, image.width))
    weights = np.outer(np.minimum(down, down[::-1]) + 1, np.minimum(across, across[::-1]) + 1)
    sums = np.zeros((outputs.shape[1], image.height, image.width), np.float32)
    total = np.zeros_like(sums[0])
    for tile, (left, top, right, bottom) in zip(np.asarray(outputs), boxes(image), strict=True):
        place = slice(max(top, 0), bottom), slice(max(left, 0), right)
        inside = tile[:, max(-top, 0) :, max(-left, 0) :][:, : len(down), : len(across)]
        sums[:, place[0], place[1]] += weights * inside
        total[place] += weights

    mask, best = np.zeros(size[::-1], np.uint8), np.full(size[::-1], -np.inf, np.float32)
    for number, plane in enumerate(sums):  # unlike resize(), transform() never antialiases
        how = Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR
        logits = np.asarray(Image.fromarray(plane / total).transform(size, *how))
        mask[logits > best] = number
        best = np.maximum(best, logits)
    return mask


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


def resized(path: str | Path) -> Image.Image:
    """Open an image, upright and at the scale at which the model sees it.

    Sizes here are (width, height), as in Pillow. Those in model.json are [height, width].
    """
    with Image.open(path) as file:
        image = to_rgb(ImageOps.exif_transpose(reduced(file)))
    if ABOUT["max_side"] and max(image.size) > ABOUT["max_side"]:
        image = ImageOps.contain(image, (ABOUT["max_side"],) * 2, Image.Resampling.BILINEAR)
    if ABOUT["fit"] == "none":
        return image
    whole, size = np.array(image.size), np.broadcast_to(ABOUT["resize"], 2)[::-1]
    if ABOUT["fit"] == "cover":
        size = np.maximum(size, size[::-1] * whole // whole[::-1])
    if ABOUT["fit"] == "pad":
        size = np.rint(whole * min(size / whole)).clip(1).astype(int)
    return image.resize(size.tolist(), Image.Resampling[ABOUT["interpolation"].upper()])


def boxes(image: Image.Image) -> list[tuple[int, int, int, int]]:
    """Return the left, top, right and bottom of the centre crop, or of each tile."""
    height, width = ABOUT["crop"]
    corners = product(starts(image.height, height), starts(image.width, width))
    return [(left, top, left + width, top + height) for top, left in corners]


def starts(length: int, crop: int) -> list[int]:
    """Return where the crops begin along one side."""
    if length <= crop:
        return [-((crop - length) // 2)]
    if "tile_overlap" not in ABOUT:
        return [round((length - crop) / 2)]
    count = 1 + int(np.ceil((length - crop) / (crop * (1 - ABOUT["tile_overlap"]))))
    return np.rint(np.linspace(0, length - crop, count)).astype(int).tolist()
