"""Test images, and what torchvision and Pillow alone make of them."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms import functional as F

MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def photo(seed, width=None, height=None):
    """Blotches of colour: no two photos, and no two crops of one, are alike."""
    rng = np.random.default_rng(seed)
    size = width or int(rng.integers(40, 120)), height or int(rng.integers(40, 120))
    blotches = rng.integers(0, 256, (7, 7, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jpg":
        options = {"quality": 92, "subsampling": 0} | options
    image.save(path, **options)


def make_folder(root, train, val, classes=("ant", "bee", "cat")):
    for split, count, first_seed in ("train", train, 0), ("val", val, 10_000):
        for number in range(count):
            name = classes[number % len(classes)]
            save(photo(first_seed + number), root / split / name / f"{number:03}.jpg")
    return root


def make_mixed(root, train, val, size=(None, None)):
    """Baseline JPEGs, progressive ones and PNGs, in turn. A file's name tells which it is."""
    kinds = [("baseline.jpg", {}), ("progressive.jpg", {"progressive": True}), ("other.png", {})]
    for split, count in ("train", train), ("val", val):
        for number in range(count):
            name, options = kinds[number % 3]
            save(
                photo(number, *size), root / split / "ab"[number % 2] / f"{number}{name}", **options
            )
    return root


def pillow(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def training_crop(image, view, size):
    left, top, width, height, *_, flip = (int(value) for value in view)
    image = F.resized_crop(image, top, left, height, width, [size, size])
    return F.to_tensor(F.hflip(image) if flip else image)


def validation_crop(image, size, mode="bilinear"):
    image = F.resize(image, int(size / 0.875), F.InterpolationMode(mode))
    return F.to_tensor(F.center_crop(image, size))


def levels_apart(normalised, reference):
    """The mean difference from a reference in [0, 1], in levels of 255."""
    return 255 * (normalised.cpu() * STD + MEAN - reference).abs().mean().item()
