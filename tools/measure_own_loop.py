"""A plain, eager ResNet-50 script, before and after it takes feedline.Loader.

python tools/measure_own_loop.py PATH     where PATH holds train/

Its DataLoader is tuned. With --untuned it is as people first write it, for the doctor to diagnose.
"""

import argparse
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

import feedline
from feedline import machine


def stock(root: str, batch_size: int, tuned: bool) -> DataLoader:
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    return DataLoader(
        datasets.ImageFolder(f"{root}/train", transforms.Compose(steps)),
        batch_size,
        shuffle=True,
        num_workers=machine.cores() if tuned else 4,
        pin_memory=tuned and torch.cuda.is_available(),
        drop_last=True,
        persistent_workers=tuned,
    )


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def speeds(loader: Iterable[Any], steps: int, tuned: bool = True) -> list[int]:
    """Images a second in each of four stretches. The first is the warm-up."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    batches, found = endless(loader), []
    for _ in range(4):
        began = time.perf_counter()
        for images, targets in islice(batches, steps):
            images = images.to(device, non_blocking=tuned, memory_format=torch.channels_last)
            targets = targets.to(device, non_blocking=tuned)
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = F.cross_entropy(model(images), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        found.append(round(steps * len(images) / (time.perf_counter() - began)))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--untuned", dest="tuned", action="store_false")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    before = stock(options.root, options.batch_size, options.tuned)
    print("Before:", speeds(before, options.steps, options.tuned)[1:])
    del before  # which ends its workers. At exit, some versions of torch wait 5 s for each
    with feedline.Loader(options.root, batch_size=options.batch_size) as loader:
        print("After:", speeds(loader, options.steps)[1:])
