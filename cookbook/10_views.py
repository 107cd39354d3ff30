"""Why are two views of a photo so much slower than one?

First what the colour changes cost on the GPU, plainly and fused. Then whole loaders, with no model.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import feedline
from cookbook import lab, rig
from feedline import machine
from feedline.data.augment import colour
from feedline.data.batch import Batch
from feedline.training.inputs import make_dataset

BATCH, SIDE, WORKERS = lab.size((256, 224, min(machine.cores(), 16)), (4, 32, 1))
COLOURS = {"jitter": [0.8, 0.8, 0.8, 0.2], "jitter_chance": 0.8, "gray": 0.2, "blur": 0.5}
VIEW = [
    T.RandomResizedCrop(SIDE, interpolation=T.InterpolationMode.BICUBIC),
    T.RandomHorizontalFlip(),
    T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
    T.RandomGrayscale(0.2),
    T.RandomApply([T.GaussianBlur(13)], 0.5),
    T.ToTensor(),
    T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


def colour_stages() -> None:
    scale, shift = torch.tensor([[0.017] * 3, [-2.0] * 3], device=lab.DEVICE)[:, :, None, None]
    images = torch.rand(BATCH, SIDE, SIDE, 3, device=lab.DEVICE).permute(0, 3, 1, 2)
    jitter = colour.Jitter([0.8, 0.8, 0.8, 0.2], 0.8, scale, shift)
    stages: list[Any] = [jitter, colour.Gray(0.2, scale, shift), colour.Blur(0.5)]
    lab.table(f"Milliseconds for {BATCH} images", "Stage", "Plain PyTorch", "Fused")
    for stage in stages:
        draws = np.random.default_rng(0).random((BATCH, stage.draws))
        work = partial(stage, Batch(images, None, {}), draws)
        with patch.object(colour, "fused", lambda _: None):
            plain = lab.speed(work, 1, calls=20)
        fused = lab.speed(work, 1, calls=20)
        lab.row(type(stage).__name__, f"{1000 / plain.mean:.2f}", f"{1000 / fused.mean:.2f}")


def views_of(count: int, photo: Any) -> list[torch.Tensor]:
    return [T.Compose(VIEW)(photo) for _ in range(count)]


def in_workers(folder: str, count: int) -> lab.Speed:
    photos, size = ImageFolder(folder, partial(views_of, count)), lab.size(32, 4)
    sampler = RandomSampler(photos, num_samples=sys.maxsize)
    batches = iter(DataLoader(photos, size, sampler=sampler, num_workers=WORKERS))
    return lab.speed(partial(next, batches), size, calls=2 * WORKERS)


def on_the_device(source: Any, count: int) -> lab.Speed:
    options: dict[str, Any] = {"views": count, "interpolation": "bicubic", **COLOURS}
    loader = feedline.Loader(source, BATCH, image_size=SIDE, strategy="gpu_decode", **options)

    def endless() -> Iterator[Any]:
        while True:
            yield from loader

    with loader:
        return lab.speed(partial(next, endless()), BATCH, calls=lab.size(48, 2))


if __name__ == "__main__":
    lab.introduce(__doc__)
    if lab.has_gpu_for("the fused kernels"):
        colour_stages()
    files: Any = make_dataset(*rig.configured(*rig.photo_keys())).sources["train"]
    lab.table("Photos a second", "Views", "torchvision in workers", "`feedline.Loader`")
    for count in 1, 2:
        lab.row(count, in_workers(files.folder, count), on_the_device(files, count))
